//! Other ways to save a model and to spell its config, from `tests/fixtures/make_layouts.py`.

use super::*;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::fs;

#[derive(Deserialize)]
struct Cases {
    tokens: Vec<u32>,
    cases: BTreeMap<String, Case>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    model: String,
    changes: Map<String, Value>,
    removed: Vec<String>,
    /// By how tensors' names start. `None` drops them.
    renamed: BTreeMap<String, Option<String>>,
    logits: Vec<f32>,
}

impl Case {
    fn rename(&self, name: String) -> Option<String> {
        match self.renamed.iter().find_map(|(old, new)| Some((new, name.strip_prefix(old)?))) {
            Some((new, rest)) => Some(format!("{}{rest}", new.as_ref()?)),
            None => Some(name),
        }
    }

    fn write(&self, folder: &Path) {
        for entry in fs::read_dir(fixture(&self.model)).unwrap().map(Result::unwrap) {
            let mut bytes = fs::read(entry.path()).unwrap();
            if entry.file_name() == "config.json" {
                let mut config: Map<_, _> = serde_json::from_slice(&bytes).unwrap();
                config.extend(self.changes.clone());
                config.retain(|key, _| !self.removed.contains(key));
                bytes = serde_json::to_vec(&config).unwrap();
            } else if entry.path().extension().unwrap() == "safetensors" {
                let (header, data) = bytes[8..].split_at(u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize);
                let table = serde_json::from_slice::<Map<_, _>>(header).unwrap().into_iter();
                let table: Map<_, _> = table.filter_map(|(name, entry)| Some((self.rename(name)?, entry))).collect();
                let header = serde_json::to_vec(&table).unwrap();
                bytes = [&(header.len() as u64).to_le_bytes()[..], &header, data].concat();
            }
            fs::write(folder.join(entry.file_name()), bytes).unwrap();
        }
    }
}

#[test]
fn every_layout_and_spelling_gives_the_logits_of_the_library_that_loads_it() {
    let (Cases { tokens, cases }, mut misses) = (reference("layouts"), Vec::new());
    assert!(cases.contains_key("tied with a head of its own"));
    for (name, case) in cases {
        let folder = tempfile::tempdir().unwrap();
        case.write(folder.path());
        if let Err(error) = Checkpoint::open(folder.path(), None) {
            misses.push(format!("{name}: {error}"));
            continue;
        }
        let expected = Logits { tokens: tokens.clone(), logits: vec![(tokens.len() - 1, case.logits)] };
        let error = Trial::new(folder.path().into(), Some("F32"), Layout::tensor, &[1, 1]).error(&expected);
        misses.extend((error >= TOLERANCE).then(|| format!("{name}: {error}")));
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
