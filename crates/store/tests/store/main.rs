mod choice;
mod download;
mod mock;
mod names;
mod on_disk;
mod peers;

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use pyrosome_store::{Error, LocalModel, ModelName, Progress, Store, StoreConfig};

const MIB: usize = 1 << 20;

fn name(text: &str) -> ModelName {
    ModelName::parse(text).unwrap()
}

fn config(home: &Path, endpoint: &str) -> StoreConfig {
    StoreConfig {
        home: home.to_owned(),
        model_dirs: Vec::new(),
        app_dirs: Vec::new(),
        offline: false,
        endpoint: endpoint.to_owned(),
        token: None,
        hub_cache: None,
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

async fn fetch(store: &Store, text: &str) -> Result<LocalModel, Error> {
    store.fetch(&name(text), None, &Progress::default()).await
}

fn flip_byte(path: &Path, offset: usize) {
    let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset as u64).unwrap();
    file.write_all_at(&[!byte[0]], offset as u64).unwrap();
    // The system's own stamp may be too coarse to differ from that of a write just before.
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
}

fn write(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}
