//! Where an answer stops, and which parts of it the client gets.

use crate::ApiError;
use crate::fields::Field;

const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone)]
pub(crate) struct OutputRules {
    /// None is empty.
    pub stop_strings: Vec<String>,
    /// Whether the text ends with the string or token that stopped it.
    pub shows_stop: bool,
    /// Whether the text has the special tokens that are no markup.
    pub shows_special_tokens: bool,
    pub shows_reasoning: bool,
}

impl OutputRules {
    pub(super) fn read(controls: &Field) -> Result<Self, ApiError> {
        let excludes_reasoning = controls.get("reasoning").get("exclude").is_true()?;
        Ok(Self {
            stop_strings: [strings(controls.get("stop_sequences"))?, strings(controls.get("stop"))?].concat(),
            shows_stop: controls.get("include_stop_str_in_output").is_true()?,
            shows_special_tokens: controls.get("skip_special_tokens").is_false()?,
            shows_reasoning: !controls.get("include_reasoning").is_false()? && !excludes_reasoning,
        })
    }
}

fn strings(field: Field) -> Result<Vec<String>, ApiError> {
    let field = field.either(["string", "array"])?;
    let invalid = || field.invalid(format!("takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"));
    if field.value.as_array().is_some_and(|items| items.len() > MAX_STOP_STRINGS) {
        return Err(invalid());
    }
    let text = |item: &Field| item.value.as_str().filter(|text| text.len() <= MAX_STOP_BYTES).map(str::to_owned);
    let strings = field.one_or_more().iter().map(text).collect::<Option<Vec<_>>>().ok_or_else(invalid)?;
    Ok(strings.into_iter().filter(|text| !text.is_empty()).collect())
}
