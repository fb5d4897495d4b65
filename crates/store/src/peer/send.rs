//! The side that has the whole model.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use pyrosome_checkpoint::{Checkpoint, ShardFile, gguf_without_tensors};

use super::verified::Verified;
use super::{Frame, Item, Kind, QUEUED_CHUNKS, Request, Stream};
use crate::hash::{CHUNK, of_chunk};
use crate::{ModelName, Progress, Store, variant};

const HEARTBEAT: Duration = Duration::from_secs(1);

/// The cause is sent to the receiver as text.
type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The disk's end of the queue to the network.
struct Outlet {
    frames: SyncSender<Frame>,
    spare: mpsc::Receiver<Vec<u8>>,
}

impl Outlet {
    /// `read` makes its buffer the chunk with the given number, and gives its hash.
    fn send(
        &self,
        request: &Request,
        size: u64,
        mut read: impl FnMut(u64, &mut Vec<u8>) -> Outcome<u64>,
    ) -> Outcome<()> {
        self.frames.send(Frame::bare(Kind::Size, size))?;
        for chunk in request.chunks.iter().flat_map(|range| range.start..range.end.min(size.div_ceil(CHUNK))) {
            let mut bytes = self.spare.try_recv().unwrap_or_default();
            bytes.resize(CHUNK.min(size - chunk * CHUNK) as usize, 0);
            let number = read(chunk, &mut bytes)?;
            self.frames.send(Frame { kind: Kind::Chunk, number, bytes })?;
        }
        Ok(())
    }

    fn send_bytes(&self, request: &Request, all: &[u8]) -> Outcome<()> {
        self.send(request, all.len() as u64, |chunk, bytes| {
            let length = bytes.len();
            bytes.copy_from_slice(&all[(chunk * CHUNK) as usize..][..length]);
            Ok(of_chunk(bytes))
        })
    }
}

impl Store {
    /// Answers another node's requests until it hangs up. One thread reads and checks while this one sends.
    pub fn supply(&self, stream: &mut dyn Stream) -> io::Result<()> {
        let progress = Progress::default();
        // A whole model is not read on for a receiver that has left.
        self.answer_requests(stream, &progress).inspect_err(|_| progress.cancel())
    }

    fn answer_requests(&self, stream: &mut dyn Stream, progress: &Progress) -> io::Result<()> {
        loop {
            let request: Request = serde_json::from_slice(&Frame::read(stream, Vec::new())?.bytes)?;
            let ((frames, queue), (spent, spare)) = (mpsc::sync_channel(QUEUED_CHUNKS), mpsc::channel());
            let (store, outlet, progress) = (self.clone(), Outlet { frames, spare }, progress.clone());
            std::thread::Builder::new().spawn(move || {
                let last = match store.produce(&request, &outlet, &progress) {
                    Ok(()) => Frame::bare(Kind::End, 0),
                    Err(cause) => Frame { kind: Kind::Refusal, number: 0, bytes: cause.to_string().into() },
                };
                let _ = outlet.frames.send(last);
            })?;
            loop {
                let frame = match queue.recv_timeout(HEARTBEAT) {
                    Ok(frame) => frame,
                    Err(RecvTimeoutError::Timeout) => Frame::bare(Kind::Wait, 0),
                    Err(RecvTimeoutError::Disconnected) => return Err(io::ErrorKind::BrokenPipe.into()),
                };
                frame.write(stream)?;
                match frame.kind {
                    Kind::End | Kind::Refusal => break,
                    Kind::Chunk => _ = spent.send(frame.bytes),
                    _ => {}
                }
            }
        }
    }

    fn produce(&self, request: &Request, outlet: &Outlet, progress: &Progress) -> Outcome<()> {
        let found = self.locate(&request.model)?.ok_or("it no longer has the model")?;
        // A path may lead to any file, and only models are handed out.
        if matches!(request.model, ModelName::Path { .. }) {
            Checkpoint::open(&found.local.path, None)?;
        }
        let _in_use = found.hold()?;
        let index = self.index(&found, progress)?.ok_or("its copy is damaged")?;
        if request.weights.as_ref().is_some_and(|weights| *weights != index.content().weights) {
            return Err("its files have changed".into());
        }
        let (files, path) = (Arc::new(Verified::new(self, &found, &index)), &found.local.path);
        match &request.item {
            Item::Index => outlet.send_bytes(request, &serde_json::to_vec(&index)?),
            Item::Vocabulary => outlet.send_bytes(request, &gguf_without_tensors(&*files, path)?),
            Item::File(name) => {
                let path = found.files.get(name).ok_or("the model has no such file")?;
                let size = index.manifest.files[name].size;
                outlet.send(request, size, |chunk, bytes| Ok(files.read_chunk(path, chunk, bytes)?))
            }
            Item::Shard { slices, key } => {
                let entry = found.files.get(variant::CONFIG).unwrap_or(path);
                let checkpoint = Checkpoint::open_files(files, entry, found.local.quantize.as_deref())?;
                let shard = ShardFile::new(checkpoint.model(), slices)?;
                if format!("{:016x}", shard.key()) != *key {
                    return Err("it reads the model differently; run the same version of Pyrosome on both".into());
                }
                outlet.send(request, shard.bytes(), |chunk, bytes| {
                    shard.read_at(&checkpoint, chunk * CHUNK, bytes)?;
                    Ok(of_chunk(bytes))
                })
            }
        }
    }
}
