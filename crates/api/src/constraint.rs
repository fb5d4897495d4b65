//! The fields with which clients of llama.cpp, vLLM and SGLang constrain an answer, in any dialect.

use crate::ApiError;
use crate::fields::Field;
use crate::openai::response_format;
use crate::request::Prompt;
use pyrosome_chat::ResponseFormat;
use serde_json::Value;

type Read = fn(&Field) -> Result<ResponseFormat, ApiError>;

const FIELDS: [(&str, Read); 8] = [
    ("json_schema", schema),
    ("grammar", grammar_text),
    ("regex", regex),
    ("ebnf", grammar_text),
    ("guided_json", schema),
    ("guided_choice", choice),
    ("guided_regex", regex),
    ("guided_grammar", grammar_text),
];
const STRUCTURED_OUTPUTS: [(&str, Read); 5] = [
    ("json", schema),
    ("json_object", |flag| Ok(if flag.is_true()? { ResponseFormat::JsonObject } else { ResponseFormat::Text })),
    ("choice", choice),
    ("regex", regex),
    ("grammar", grammar_text),
];

/// A conversation takes the constraint as its response format. For any other prompt, its grammar is returned.
pub(crate) fn read(body: &Field, prompt: &mut Prompt) -> Result<Option<String>, ApiError> {
    let (structured, standard) = (body.get("structured_outputs"), body.get("response_format"));
    structured.object()?;
    body.refuse(&["grammar_lazy", "guided_whitespace_pattern", "structural_tag"])?;
    structured.refuse(&[
        "structural_tag",
        "whitespace_pattern",
        "disable_any_whitespace",
        "disable_additional_properties",
    ])?;
    let mut raw = ResponseFormat::Text;
    let format = match prompt {
        Prompt::Chat(conversation) => &mut conversation.response_format,
        _ => {
            raw = response_format(&standard, &standard.get("json_schema").get("schema").or(standard.get("schema")))?;
            &mut raw
        }
    };
    let mut first = "the response format";
    for (owner, fields) in [(body, &FIELDS[..]), (&structured, &STRUCTURED_OUTPUTS)] {
        for &(name, read) in fields {
            let field = owner.get(name);
            // llama.cpp's own page sends an empty grammar for none.
            match if field.is_set() && *field.value != "" { read(&field)? } else { ResponseFormat::Text } {
                ResponseFormat::Text => {}
                wanted if wanted == *format => {}
                // A schema only says more of the object.
                wanted @ ResponseFormat::JsonSchema(_) if *format == ResponseFormat::JsonObject => *format = wanted,
                wanted if *format == ResponseFormat::Text => (*format, first) = (wanted, name),
                _ => return Err(field.invalid(format!("and {first} both constrain the answer; send one"))),
            }
        }
    }
    Ok(pyrosome_chat::completion_grammar(&raw)?)
}

fn schema(field: &Field) -> Result<ResponseFormat, ApiError> {
    let schema = field.value.as_str().map_or_else(|| Ok(field.value.clone()), serde_json::from_str::<Value>);
    match schema.map_err(|error| field.invalid(format!("is not JSON: {error}")))? {
        schema @ Value::Object(_) => Ok(ResponseFormat::JsonSchema(schema)),
        _ => Err(field.invalid("must be a JSON schema")),
    }
}

fn choice(field: &Field) -> Result<ResponseFormat, ApiError> {
    let words =
        field.list()?.iter().map(|word| Ok(word.required_text()?.to_owned())).collect::<Result<Vec<_>, ApiError>>()?;
    if words.is_empty() {
        Err(field.invalid("is empty; give at least one text"))
    } else {
        Ok(ResponseFormat::Choice(words))
    }
}

fn regex(field: &Field) -> Result<ResponseFormat, ApiError> {
    Ok(ResponseFormat::Regex(field.required_text()?.to_owned()))
}

fn grammar_text(field: &Field) -> Result<ResponseFormat, ApiError> {
    Ok(ResponseFormat::Grammar(field.required_text()?.to_owned()))
}
