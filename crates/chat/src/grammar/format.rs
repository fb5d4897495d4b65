//! The rules for an answer in a response format.

use super::gbnf;
use super::json::{Json, Style};
use super::lark::{Lark, Spelling};
use crate::regular::Regular;
use crate::schema::{Budget, Flaw, Schema};
use crate::{Error, ResponseFormat};

/// None for free text. A regular expression does not get to match what starts with `think`, which opens reasoning.
pub(super) fn write(
    lark: &mut Lark,
    format: &ResponseFormat,
    think: Option<&str>,
    budget: &Budget,
) -> Result<Option<String>, Error> {
    let invalid = |what: &str, cause: &str| Error::Invalid {
        reason: format!("the response's {what} cannot be enforced: {cause}; correct or simplify it"),
    };
    let rule = match format {
        ResponseFormat::Text => return Ok(None),
        ResponseFormat::JsonObject => Json::new(lark, Style::of_answers()).any_object,
        ResponseFormat::JsonSchema(schema) => {
            let write = |schema| Json::new(lark, Style::of_answers()).write(lark, &schema).ok_or_else(Flaw::too_large);
            Schema::of_answer(schema, budget).and_then(write).map_err(|flaw| flaw.refusal("the response", ""))?
        }
        ResponseFormat::Choice(words) => lark.texts(&Regular::words(words), Spelling::Raw),
        ResponseFormat::Regex(pattern) => {
            let texts = Regular::matching(pattern).map_err(|cause| invalid("regex", &cause))?;
            let opening = Regular::new(r"\s+").or(&Regular::literal("")).then(&Regular::words(think));
            let texts = texts.without(&opening.then(&Regular::anything()));
            match budget.has_any(&texts) {
                Ok(Some(true)) => lark.texts(&texts, Spelling::Raw),
                Ok(Some(false)) => return Err(invalid("regex", "no answer matches it")),
                _ => return Err(invalid("regex", "it is too large or intricate")),
            }
        }
        ResponseFormat::Grammar(source) if source.contains("::=") => {
            gbnf::write(lark, source).map_err(|cause| invalid("grammar", &cause))?
        }
        // This comes first in the whole grammar, so llguidance's errors have the client's line numbers.
        ResponseFormat::Grammar(source) => lark.rule(&format!("%lark {{ {source}\n}}")),
    };
    if lark.is_full() { Err(invalid("format", "it is too large")) } else { Ok(Some(rule)) }
}
