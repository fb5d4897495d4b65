//! The model files that every node has.

use pyrosome_store::{ModelName, Progress, Store, StoreConfig};
use pyrosome_vocab::Tokenizer;
use serde_json::{Deserializer, Value, json};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempDir;

pub const MODELS: [&str; 3] = ["llama-8x2", "granite", "llama-9x3"];
/// A second name of the heavy model.
pub const TWIN: &str = "twin";

/// The real files of three tiny models. Only their headers and tokenizer are read.
pub struct Models {
    pub store: Store,
    pub tokenizer: Arc<Tokenizer>,
    _home: TempDir,
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models")
}

impl Models {
    pub fn open() -> Self {
        Self::in_folder(tempfile::tempdir().unwrap(), fixtures())
    }

    /// Only the last model, with its feed-forward layers widened to 177 MiB of zeros.
    pub fn heavy() -> Self {
        const WIDTHS: [u64; 2] = [168, 168 << 9];
        let (home, tiny) = (tempfile::tempdir().unwrap(), fixtures().join(MODELS[2]));
        let (folder, read) = (home.path().join("heavy"), |file| fs::read(tiny.join(file)).unwrap());
        let first_json = |bytes: &[u8]| Deserializer::from_slice(bytes).into_iter::<Value>().next().unwrap().unwrap();
        let (mut config, mut tensors) = (first_json(&read("config.json")), first_json(&read("model.safetensors")[8..]));
        config["intermediate_size"] = WIDTHS[1].into();
        let mut end = 0;
        for tensor in tensors.as_object_mut().unwrap().values_mut().filter(|tensor| tensor["shape"].is_array()) {
            let shape = tensor["shape"].as_array().unwrap().iter().flat_map(Value::as_u64);
            let shape = Vec::from_iter(shape.map(|size| if size == WIDTHS[0] { WIDTHS[1] } else { size }));
            let start = end;
            end += 4 * shape.iter().product::<u64>();
            (tensor["shape"], tensor["data_offsets"]) = (json!(shape), json!([start, end]));
        }
        let (model, header) = (folder.join(MODELS[2]), tensors.to_string());
        fs::create_dir_all(&model).unwrap();
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        fs::write(model.join("tokenizer.json"), read("tokenizer.json")).unwrap();
        let mut weights = fs::File::create(model.join("model.safetensors")).unwrap();
        weights.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
        weights.set_len(8 + header.len() as u64 + end).unwrap();
        std::os::unix::fs::symlink(&model, folder.join(TWIN)).unwrap();
        Self::in_folder(home, folder)
    }

    fn in_folder(home: TempDir, folder: PathBuf) -> Self {
        let (model_dirs, endpoint) = (vec![folder], String::new());
        let config = StoreConfig {
            home: home.path().into(),
            model_dirs,
            app_dirs: Vec::new(),
            offline: true,
            endpoint,
            token: None,
            hub_cache: None,
        };
        let store = Store::new(config).unwrap();
        // So that the first seed finds the store as later ones do.
        MODELS.iter().for_each(|model| drop(store.examine(&name(model), true, &Progress::default()).unwrap()));
        let tokenizer = Arc::new(Tokenizer::open(&fixtures().join(MODELS[0]), || unreachable!()).unwrap());
        Self { store, tokenizer, _home: home }
    }
}

pub fn name(model: &str) -> ModelName {
    ModelName::parse(model).unwrap()
}
