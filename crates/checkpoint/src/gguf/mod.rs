//! A GGUF file.

mod header;
mod keys;
mod names;

pub(crate) use keys::GgufKeys;

use crate::source::{self, Name, Source};
use crate::{Config, Problem, Weight};
use header::Value;
use std::path::Path;

pub(crate) fn open(path: &Path) -> Result<Source, Problem> {
    let (file, file_bytes) = source::open_file(path)?;
    let mut header = header::read(&file, file_bytes)?;
    if matches!(header.values.get("split.count"), Some(Value::Integer(2..))) {
        return Err(Problem::Unsupported("it is one of several parts, which llama-gguf-split --merge can join".into()));
    }
    let config = keys::config(&header.values, &mut header.entries)?;
    Ok(Source { config, files: vec![(path.to_owned(), file)], entries: header.entries, name })
}

fn name(config: &Config, weight: Weight) -> Name {
    names::tensor(config, weight).into()
}
