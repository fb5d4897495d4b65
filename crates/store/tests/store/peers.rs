//! Files and shards between two stores, over sockets that break or garble on request.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pyrosome_checkpoint::{Checkpoint, Layout, Stage};
use pyrosome_store::{Cut, Error, ModelName, Peer, Progress, Store, StoreConfig, Stream};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::mock::noise;
use crate::{MIB, config, fixture, flip_byte, name};

#[derive(Clone, Copy)]
enum Line {
    Sound,
    BreaksAt(usize),
    GarblesAt(usize),
}

struct Socket {
    stream: UnixStream,
    line: Line,
    position: usize,
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (count, start) = (self.stream.read(bytes)?, self.position);
        self.position += count;
        match self.line {
            Line::BreaksAt(end) if self.position > end => return Ok(0),
            Line::GarblesAt(at) if (start..self.position).contains(&at) => bytes[at - start] ^= 1,
            _ => {}
        }
        Ok(count)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It can be dialed once for each of `lines`.
fn peer_with(lines: &[Line], serve: impl Fn(UnixStream) + Clone + Send + 'static) -> Peer {
    let lines = std::cell::RefCell::new(std::collections::VecDeque::from(lines.to_vec()));
    let connect = move || {
        let line = lines.borrow_mut().pop_front().ok_or(io::ErrorKind::ConnectionRefused)?;
        let ((stream, far), serve) = (UnixStream::pair()?, serve.clone());
        std::thread::spawn(move || serve(far));
        Ok(Box::new(Socket { stream, line, position: 0 }) as Box<dyn Stream>)
    };
    Peer { name: "a".into(), connect: Box::new(connect) }
}

fn peer(store: &Store, lines: &[Line]) -> Peer {
    let store = store.clone();
    peer_with(lines, move |mut stream| _ = store.supply(&mut stream))
}

/// A store with this model folder, and an empty one.
fn stores(folder: &Path) -> (Store, Store, TempDir) {
    let root = tempdir().unwrap();
    let source = StoreConfig { model_dirs: vec![folder.to_owned()], ..config(&root.path().join("a"), "") };
    (Store::new(source).unwrap(), Store::new(config(&root.path().join("b"), "")).unwrap(), root)
}

async fn copy(store: &Store, model: &ModelName, peers: Vec<Peer>) -> Result<Vec<u8>, Error> {
    store.copy(model, None, peers, &Progress::default()).await?;
    Ok(fs::read(store.find(model)?.unwrap().path).unwrap())
}

#[tokio::test]
async fn a_copy_resumes_after_a_break_and_refuses_a_garbled_chunk() {
    let (folder, file, model) = (tempdir().unwrap(), noise("m", 4 * MIB), name("m"));
    fs::write(folder.path().join("m.gguf"), &file).unwrap();
    let (source, target, _root) = stores(folder.path());
    let error = copy(&target, &model, vec![peer(&source, &[Line::BreaksAt(5 * MIB / 2)])]).await.unwrap_err();
    assert!(error.to_string().contains("from node a") && target.find(&model).unwrap().is_none(), "{error}");
    assert_eq!(target.bytes_begun(&model), 2 * MIB as u64);

    let peers = vec![peer(&source, &[Line::GarblesAt(3 * MIB / 2)]), peer(&source, &[Line::Sound])];
    assert!(copy(&target, &model, peers).await.unwrap() == file);
    assert_eq!(target.received().from_peers / MIB as u64, 5);
}

#[tokio::test]
async fn a_shard_has_a_ranks_slices_and_is_kept_and_repaired() {
    let ((source, target, _root), model) = (stores(&fixture("models")), name("granite"));
    let whole = source.examine(&model, true, &Progress::default()).unwrap().unwrap();
    let (content, original) = (whole.content.unwrap(), Checkpoint::open(&whole.local.path, None).unwrap());
    let stage = Stage { layers: 0..original.model().config.layers.len(), shares: vec![1, 1] };
    let layout = Layout { stages: vec![stage], expert_ranks: None };
    let cut = Cut::new(original.model(), &layout, 1).unwrap();
    let shard = async |peers| {
        let path = target.shard(&model, &content, &cut, peers, &Progress::default()).await.unwrap().weights.path;
        let shard = Checkpoint::open(&path, None).unwrap();
        for (weight, slice) in layout.slices(original.model(), 1).unwrap() {
            let [mut own, mut expected] = [Vec::new(), Vec::new()];
            shard.read(weight, &slice, |bytes| own.extend_from_slice(bytes)).unwrap();
            original.read(weight, &slice, |bytes| expected.extend_from_slice(bytes)).unwrap();
            assert!(own == expected, "{weight:?}");
        }
        path
    };
    let path = shard(vec![peer(&source, &[Line::Sound])]).await;
    assert!(target.shards(&model).unwrap().unwrap().has(&cut) && target.find(&model).unwrap().is_none());
    assert!(target.hold_vocabulary(&model, &content).unwrap().unwrap().weights.path.join("tokenizer.json").exists());
    let tomorrow = std::time::SystemTime::now() + std::time::Duration::from_secs(24 * 3600);
    fs::File::open(path.with_extension("shard.journal")).unwrap().set_modified(tomorrow).unwrap();
    target.drop_old_shards().unwrap();
    shard(Vec::new()).await;
    flip_byte(&path, 200_000);
    shard(vec![peer(&source, &[Line::Sound])]).await;
    flip_byte(&path, 200_000);
    fs::remove_file(path.with_extension("shard.journal")).unwrap();
    shard(vec![peer(&source, &[Line::Sound])]).await;

    // The first release named it otherwise, and a copy of the store has other stamps.
    let renamed = path.with_file_name("0123456789abcdef.shard");
    for ending in ["shard", "shard.journal", "shard.json"] {
        fs::copy(path.with_extension(ending), renamed.with_extension(ending)).unwrap();
        fs::remove_file(path.with_extension(ending)).unwrap();
    }
    assert!(target.shards(&model).unwrap().unwrap().has(&cut));
    assert_eq!(shard(Vec::new()).await, renamed);
    flip_byte(&renamed, 200_000);
    assert!(shard(vec![peer(&source, &[Line::Sound])]).await == path && !renamed.exists());

    let other = pyrosome_store::Content { weights: "0".repeat(32), ..content };
    let refused = target.shard(&model, &other, &cut, vec![peer(&source, &[Line::Sound])], &Progress::default()).await;
    assert!(refused.err().unwrap().to_string().contains("its files have changed"));
}

#[tokio::test]
async fn a_peers_names_stay_inside_the_store() {
    let (hash, outside) = ("0".repeat(32), "../../../../../../outside");
    let file = format!("{outside}.gguf");
    for (file, hash, revision) in [(&*file, &*hash, &*hash), ("m.gguf", outside, &hash), ("m.gguf", &hash, outside)] {
        let manifest = json!({"revision": revision, "files": {file: {"size": 0, "hash": hash}}});
        let index = json!({"manifest": manifest, "chunks": {file: []}}).to_string();
        let serve = move |mut stream: UnixStream| {
            let (size, sum) = (index.len() as u64, twox_hash::XxHash3_64::oneshot(index.as_bytes()));
            for (kind, number, body) in [(2u32, size, ""), (3, sum, &*index), (4, 0, "")] {
                let header = [&kind.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), &number.to_le_bytes()];
                stream.write_all(&[&header.concat(), body.as_bytes()].concat()).unwrap();
            }
            let _ = io::copy(&mut stream, &mut io::sink());
        };
        let (_, target, root) = stores(Path::new("unused"));
        let error = copy(&target, &name("m"), vec![peer_with(&[Line::Sound], serve)]).await.unwrap_err();
        assert!(error.to_string().contains("its list of files is unusable"), "{error}");
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn a_path_is_handed_out_only_if_it_is_a_model() {
    let (source, target, root) = stores(Path::new("unused"));
    let (notes, gguf) = (root.path().join("notes.txt"), fixture("models/llama-8x2-f32.gguf"));
    fs::write(&notes, "these are no weights").unwrap();
    let ask =
        async |path| copy(&target, &ModelName::Path { path, tag: None }, vec![peer(&source, &[Line::Sound])]).await;
    assert!(matches!(ask(notes).await, Err(Error::Peer { .. })) && target.received().from_peers == 0);
    ask(gguf.clone()).await.unwrap();
    assert!(target.received().from_peers > gguf.metadata().unwrap().len());
}

#[tokio::test]
async fn a_vocabulary_that_was_stored_without_hashes_is_used_alone_and_replaced_in_company() {
    let ((source, target, _root), model) = (stores(&fixture("models")), name("granite"));
    let whole = source.examine(&model, true, &Progress::default()).unwrap().unwrap();
    let (content, original) = (whole.content.unwrap(), Checkpoint::open(&whole.local.path, None).unwrap());
    let stage = Stage { layers: 0..original.model().config.layers.len(), shares: vec![1] };
    let cut = Cut::new(original.model(), &Layout { stages: vec![stage], expert_ranks: None }, 0).unwrap();
    let template = async |peers| {
        target.shard(&model, &content, &cut, peers, &Progress::default()).await.unwrap();
        target.hold_vocabulary(&model, &content).unwrap().unwrap().weights.path.join("chat_template.jinja")
    };
    let path = template(vec![peer(&source, &[Line::Sound])]).await;
    let text = fs::read(&path).unwrap();
    fs::remove_file(path.parent().unwrap().with_extension("json")).unwrap();
    assert_eq!(template(Vec::new()).await, path);
    flip_byte(&path, 9);
    assert_eq!(fs::read(template(vec![peer(&source, &[Line::Sound])]).await).unwrap(), text);
}
