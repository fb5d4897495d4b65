//! A GGUF model, in one file or several.

mod architectures;
mod header;
mod keys;
mod libllama;
mod names;
mod ollama;
mod parts;
mod projector;

pub use architectures::LIBLLAMA_ARCHITECTURES;
pub(crate) use architectures::libllama_runs;
pub(crate) use keys::GgufKeys;
pub use parts::first_gguf_part;
pub use projector::{is_projector, projector_of};

use crate::bind::bind;
use crate::quantize::Recipe;
use crate::source::Source;
use crate::{Error, Files, Problem};
use std::path::Path;

pub(crate) fn open(files: &dyn Files, path: &Path, recipe: Option<&Recipe>) -> Result<Source, Error> {
    if recipe.is_some() {
        return Err(Problem::Unsupported("only safetensors can be quantized while loading".into()).at(path));
    }
    let (header, paths) = parts::read(files, path)?;
    ollama::refuse_own_conversion(&header).map_err(|problem| problem.at(path))?;
    let source = match native(&header) {
        Err(Problem::Unsupported(reason)) => libllama::describe(&header, reason),
        native => native,
    };
    let mut source = Source { paths, ..source.map_err(|problem| problem.at(path))? };
    projector::add_tower(files, path, &header, &mut source).map(|()| source)
}

/// The same as libllama would run it, though the native engine could.
pub(crate) fn open_for_libllama(files: &dyn Files, path: &Path) -> Result<Source, Error> {
    let (header, paths) = parts::read(files, path)?;
    let source = libllama::describe(&header, "--engine libllama was given".to_owned());
    let mut source = Source { paths, ..source.map_err(|problem| problem.at(path))? };
    projector::add_tower(files, path, &header, &mut source).map(|()| source)
}

fn native(header: &header::Header) -> Result<Source, Problem> {
    let mut entries = header.entries.clone();
    let (config, definition) = keys::config(&header.values, &mut entries)?;
    let is_of_predictor = names::is_of_predictor(&config);
    bind(config, definition.predicts, &entries, &names::of, is_of_predictor)
}

/// A GGUF file with a model's keys and none of its tensors, which is enough for its tokenizer and chat template.
pub fn gguf_without_tensors(files: &dyn Files, path: &Path) -> Result<Vec<u8>, Error> {
    let first = first_gguf_part(path);
    header::without_tensors(files, &first).map_err(|problem| problem.at(&first))
}
