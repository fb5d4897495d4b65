//! Ollama has converted some families its own way, and translates those files as it loads them.

use super::header::{Header, Value};
use crate::Problem;

const OWN_ARCHITECTURES: [&str; 6] = ["gptoss", "glm4moelite", "qwen25vl", "glmocr", "deepseekocr", "nemotron_h_omni"];
/// Those of a tower, which llama.cpp keeps in a file of its own.
const TOWER_PREFIXES: [&str; 3] = ["v.", "a.", "mm."];
const OWN_TENSORS: [&str; 2] = ["dense.0.weight", "blk.0.ssm_dt"];
/// After the architecture's name. Read as llama.cpp's files are, these would give wrong answers and no error.
const OWN_KEYS: [&str; 4] =
    ["rope.global.freq_base", "rope.local.freq_base", "ssm.v_head_reordered", "rope.scaling_beta"];

pub(super) fn refuse_own_conversion(header: &Header) -> Result<(), Problem> {
    let is_own_tensor = |name: &String| {
        OWN_TENSORS.contains(&name.as_str()) || TOWER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    let is_own_key = |key: &String| key.split_once('.').is_some_and(|(_, key)| OWN_KEYS.contains(&key));
    let architecture = header.values.get("general.architecture");
    let is_own = matches!(architecture, Some(Value::Text(name)) if OWN_ARCHITECTURES.contains(&name.as_str()))
        || header.entries.keys().any(is_own_tensor)
        || header.values.keys().any(is_own_key);
    if is_own && header.entries.contains_key("token_embd.weight") {
        return Err(Problem::Unsupported(
            "it is in a form of GGUF that only Ollama reads, so take the model from a hub".into(),
        ));
    }
    Ok(())
}
