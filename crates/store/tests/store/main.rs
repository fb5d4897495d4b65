mod download;
mod mock;
mod names;
mod on_disk;

use std::path::Path;

use pyrosome_store::{ModelName, StoreConfig};

fn name(text: &str) -> ModelName {
    ModelName::parse(text).unwrap()
}

fn config(home: &Path, endpoint: &str) -> StoreConfig {
    StoreConfig {
        home: home.to_owned(),
        model_dirs: Vec::new(),
        offline: false,
        endpoint: endpoint.to_owned(),
        token: None,
        hub_cache: None,
    }
}

fn write(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}
