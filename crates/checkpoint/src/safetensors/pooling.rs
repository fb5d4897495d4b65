//! What sentence-transformers' files say an embedding is. Here it is the last token's hidden state, at length one.

use super::read_json;
use crate::error::quoted;
use crate::files::is_absent;
use crate::{Error, Files, Problem};
use serde_json::Value;
use std::path::Path;

/// Refuses a model whose vectors are made in another way.
pub(super) fn check(files: &dyn Files, folder: &Path) -> Result<(), Error> {
    let list = folder.join("modules.json");
    if is_absent(files, &list) {
        return Ok(());
    }
    let modules = read_json(files, &list).map_err(|problem| problem.at(&list))?;
    for module in modules.as_array().into_iter().flatten() {
        let text = |key: &str| module[key].as_str().unwrap_or_default();
        match text("type").rsplit('.').next().unwrap_or_default() {
            "Transformer" | "Normalize" => {}
            "Pooling" => {
                let path = folder.join(Path::new(text("path")).file_name().unwrap_or_default()).join("config.json");
                let keys = read_json(files, &path).map_err(|problem| problem.at(&path))?;
                if let Some(mode) = modes(&keys).find(|mode| *mode != "lasttoken") {
                    let reason = format!("its pooling mode is {}, which runs only from a GGUF file", quoted(mode));
                    return Err(Problem::Unsupported(reason).at(&path));
                }
            }
            other => return Err(Problem::Unsupported(format!("it has the module {}", quoted(other))).at(&list)),
        }
    }
    Ok(())
}

/// Older files have a flag for each mode, and newer ones a name or a list of names.
fn modes(keys: &Value) -> impl Iterator<Item = &str> {
    let set = keys.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
    let named = keys["pooling_mode"].as_array().into_iter().flatten().chain([&keys["pooling_mode"]]);
    set.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).chain(named.filter_map(Value::as_str))
}
