//! The schemas that pydantic, zod and tools' authors write, with Python's jsonschema as the judge.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use llguidance::Matcher;
use pyrosome_chat::{Conversation, Error, Message, ResponseFormat, Role, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::grammars::{accepts, allows, allows_tokens, choosing, matcher, models};
use crate::model::{FAMILIES, Model, SPECIALS, question, tool};
use crate::notations::NOTATIONS;
use crate::support::peers;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/schemas");
/// JSON, and the two forms in which strings have no quotes.
const TEMPLATES: [&str; 3] = ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "GLM-4.6"];
/// Templates, and the cases whose samples a grammar allows only in another spelling than theirs.
const RESPELLED: [(&str, &str); 5] = [
    // In compact JSON.
    ("", "constant structures"),
    // In JSON rather than in tags.
    ("MiniMax-M3", "tuple"),
    ("MiniMax-M3", "set of enums"),
    // With the keys that are not listed last.
    ("gemma-4", "pydantic extra"),
    // With the backslash escaped.
    ("LFM2.5", "pydantic str"),
];
const WALKS: usize = 8;

#[derive(Deserialize)]
struct Case {
    name: String,
    schema: Value,
    /// Values that fit, and that a model must be able to write.
    #[serde(default)]
    samples: Vec<Value>,
    /// A word of the refusal, if it cannot be enforced.
    refused: Option<String>,
}

fn cases() -> Vec<Case> {
    let text = ["pydantic", "zod", "others"].map(|name| fs::read_to_string(format!("{FOLDER}/{name}.jsonl")).unwrap());
    text.concat().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn forcing(schema: &Value, strict: bool) -> Conversation {
    let mut tool = tool("act", schema.clone());
    tool["function"]["strict"] = strict.into();
    Conversation { tools: vec![tool], ..choosing(ToolChoice::Named("act".into())) }
}

fn answering(schema: &Value) -> Conversation {
    Conversation { tools: Vec::new(), response_format: ResponseFormat::JsonSchema(schema.clone()), ..question() }
}

fn call(model: &Model, name: &str, arguments: &Value) -> String {
    let pairs = |write: fn(&str, String) -> String| {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        arguments.as_object().unwrap().iter().map(|(key, value)| write(key, text(value))).collect::<String>()
    };
    let body = match model.format {
        "Qwen XML" => {
            let pairs = pairs(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
            format!("\n<function={name}>\n{pairs}</function>")
        }
        "GLM" => {
            name.to_owned() + &pairs(|key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"))
        }
        _ => format!("\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}"),
    };
    format!("<tool_call>{body}\n</tool_call>")
}

/// The tokens of a model that picks any allowed byte or phrase, if it comes to an end. The phrases close what is open,
/// and spell in strings what could be taken for something else.
fn walk(mut matcher: Matcher, model: &Model, phrases: &[Vec<u32>], state: &mut u64) -> Option<Vec<u32>> {
    let mut random = |count: usize| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*state >> 33) as usize % count
    };
    let (end, mut tokens) = (model.tokens.len() as u32 - 1, Vec::new());
    while tokens.len() < 600 {
        let allowed = matcher.compute_mask_or_eos().unwrap().to_list();
        let mut next = vec![allowed[random(allowed.len())]];
        if next == [end] {
            return Some(tokens);
        }
        for _ in 0..if allowed.len() > 1 { 6 } else { 0 } {
            let phrase = &phrases[random(phrases.len())];
            if allowed.contains(&phrase[0]) && matcher.validate_tokens(phrase).unwrap() == phrase.len() {
                next = phrase.clone();
                break;
            }
        }
        matcher.consume_tokens(&next).unwrap();
        tokens.extend(next);
    }
    None
}

/// The answers or arguments of some walks.
fn walks(model: &Model, conversation: &Conversation, start: &Matcher, more_phrases: &[&str]) -> Vec<String> {
    let phrases = [
        "\"",
        "\"",
        "}",
        "]",
        "\n</parameter>",
        "</arg_value>",
        "</parameter>",
        "</arg_key>",
        ">",
        "5",
        "null",
        "[7]",
        "0",
        "9",
        " ann ",
        "@a.bc",
        "://a",
        "/z",
        "=",
        "e",
        "-",
        "\\u0061",
    ];
    let phrases: Vec<_> = phrases.iter().chain(more_phrases).map(|phrase| model.encode(phrase)).collect();
    let mut state = 0x5eed;
    let parser = model.template.prepare(conversation).unwrap().parser;
    let read = |tokens: Vec<u32>| {
        let mut answer = model.parse(parser.clone(), &tokens);
        assert_eq!(answer.calls.len(), conversation.tools.len(), "{answer:?}");
        assert_eq!(answer.text.is_empty(), !answer.calls.is_empty(), "{answer:?}");
        answer.calls.pop().map_or(answer.text, |(_, arguments)| arguments)
    };
    (0..WALKS).filter_map(|_| walk(start.clone(), model, &phrases, &mut state)).map(read).collect()
}

#[test]
fn a_strict_schema_allows_its_values_and_no_others_in_every_syntax() {
    let Some(peers) = peers() else { return };
    let models = TEMPLATES.map(|name| Model::real(name, &SPECIALS).unwrap());
    let (mut written, mut faults) = (Vec::new(), Vec::new());
    for Case { name, schema, samples, .. } in cases().into_iter().filter(|case| case.refused.is_none()) {
        let calling = models.iter().map(|model| (model, forcing(&schema, true)));
        for (model, conversation) in calling.chain([(&models[0], answering(&schema))]) {
            let is_call = !conversation.tools.is_empty();
            let label = format!("{name}, {}", if is_call { model.format } else { "answer" });
            let prepared = model.template.prepare(&conversation).unwrap_or_else(|error| panic!("{label}: {error}"));
            let start = matcher(model, &conversation);
            for sample in &samples {
                let output = if is_call { call(model, "act", sample) } else { sample.to_string() };
                let calls = model.parse(prepared.parser.clone(), &model.encode(&output)).parsed_calls();
                if !allows(start.clone(), model, &output) || (is_call && calls != [json!(["act", sample])]) {
                    faults.push(format!("{label}: cannot write {sample}"));
                }
            }
            let texts = walks(model, &conversation, &start, &[]);
            faults.extend(texts.is_empty().then(|| format!("{label}: no walk ends")));
            written.push(json!([label, schema, texts]));
        }
    }
    judge(&peers, &written, faults);
}

/// Each notation takes a fifth of the schemas, or all of them under `scripts/fuzz`.
#[test]
fn fuzzed_arguments_in_every_notation_fit_a_strict_schema() {
    let Some(peers) = peers() else { return };
    let stride = if std::env::var_os("FUZZ_EFFORT").is_some() { 1 } else { 5 };
    let (mut written, mut faults) = (Vec::new(), Vec::new());
    for (index, notation) in NOTATIONS[..5].iter().enumerate() {
        let model = notation.model().unwrap();
        let cases = cases().into_iter().filter(|case| case.refused.is_none()).skip(index % stride).step_by(stride);
        for Case { name, schema, samples, .. } in cases {
            let (label, conversation) = (format!("{name}, {}", notation.template), forcing(&schema, true));
            let prepared = model.template.prepare(&conversation).unwrap_or_else(|error| panic!("{label}: {error}"));
            let start = matcher(&model, &conversation);
            // This template leaves out what is null.
            let is_written =
                |sample: &&Value| notation.template != "MiniMax-M3" || !sample.to_string().contains("null");
            for sample in samples.iter().filter(is_written) {
                let tokens = notation.call(&model, "act", sample);
                let calls = model.parse(prepared.parser.clone().with_whole_calls(), &tokens).parsed_calls();
                let is_respelled =
                    RESPELLED.iter().any(|(family, case)| notation.template.contains(family) && name.contains(case));
                if !(is_respelled || allows_tokens(start.clone(), &model, &tokens)) || calls != [json!(["act", sample])]
                {
                    faults.push(format!("{label}: cannot write {sample}; reads {}", json!(calls)));
                }
            }
            let texts = walks(&model, &conversation, &start, notation.closers);
            faults.extend(texts.is_empty().then(|| format!("{label}: no walk ends")));
            written.push(json!([label, schema, texts]));
        }
    }
    judge(&peers, &written, faults);
}

/// Each of `written` is a label, a schema and texts that must fit it.
fn judge(peers: &Path, written: &[Value], mut faults: Vec<String>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!(written).to_string()).unwrap();
    let mut judge = Command::new(peers.join("env/bin/python"));
    let verdict = judge.arg(format!("{FOLDER}/judge.py")).stdin(file.reopen().unwrap()).output().unwrap();
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&verdict.stderr));
    faults.extend(String::from_utf8_lossy(&verdict.stdout).lines().map(str::to_owned));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn what_cannot_be_enforced_is_refused_if_strict_and_else_still_called() {
    for name in TEMPLATES {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        for Case { name, schema, refused, .. } in cases() {
            let Some(word) = refused else { continue };
            for (conversation, owner) in [(forcing(&schema, true), "tool act"), (answering(&schema), "response")] {
                let Err(Error::Invalid { reason }) = model.template.prepare(&conversation) else { panic!("{name}") };
                assert!([owner, "#/", &word].iter().all(|part| reason.contains(part)), "{name}: {reason}");
            }
            let loose = forcing(&schema, false);
            assert!(!walks(&model, &loose, &matcher(&model, &loose), &[]).is_empty(), "{name}");
        }
    }
}

#[test]
fn no_schema_of_a_tool_makes_a_template_fail() {
    let (cases, mut faults) = (cases(), Vec::new());
    let tools: Vec<_> = cases.iter().map(|case| tool(&case.name.replace(' ', "_"), case.schema.clone())).collect();
    for (name, _) in FAMILIES {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        match model.template.prepare(&Conversation { tools: tools.clone(), ..question() }) {
            Ok(prepared) => assert!(crate::text(&prepared.spans).contains("puppy"), "{name}"),
            Err(error) => faults.push(format!("{name}: {error}")),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn object(count: usize, property: impl Fn(usize) -> Value) -> Value {
    let properties: Value = (0..count).map(|index| (format!("p{index}"), property(index))).collect();
    json!({"type": "object", "properties": properties})
}

#[test]
fn large_schemas_work_or_are_refused_by_their_limit() {
    // llguidance recurses along a grammar's rules, so the engine gives it this much.
    thread::Builder::new().stack_size(256 << 20).spawn(try_large_schemas).unwrap().join().unwrap();
}

fn try_large_schemas() {
    let chain =
        (0..2000).map(|link| (link.to_string(), object(1, |_| json!({"$ref": format!("#/$defs/{}", link + 1)}))));
    let chain = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter(chain.chain([("2000".into(), json!({}))]))});
    let words: Vec<_> = (0..10_000).map(|index| format!("word {index}")).collect();
    let choices = vec![json!({"anyOf": [{"minProperties": 0}, {"maxProperties": 9}]}); 40];
    let cases = [
        (object(600, |_| json!({"type": "integer"})), json!({"p0": 1, "p599": 2}), None),
        (object(1, |_| json!({"enum": words})), json!({"p0": "word 9999"}), None),
        (chain, json!({"p0": {"p0": {}}}), None),
        (object(6000, |_| json!({"type": "integer"})), json!({"p5999": 2}), Some("6000 optional properties")),
        (json!({"allOf": choices}), json!({"p0": 1}), Some("too large")),
    ];
    for name in &TEMPLATES[..2] {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        for (schema, arguments, refusal) in &cases {
            if let Some(word) = refusal {
                let Err(Error::Invalid { reason }) = model.template.prepare(&forcing(schema, true)) else { panic!() };
                assert!(reason.contains(word) && reason.contains("tool act"), "{reason}");
            }
            assert!(
                accepts(&model, &forcing(schema, refusal.is_none()), &call(&model, "act", arguments)),
                "{arguments}"
            );
        }
        let tools =
            (0..2048).map(|index| tool(&format!("t{index}"), object(8, |_| json!({"maximum": index})))).collect();
        let many = Conversation { tools, ..choosing(ToolChoice::Required) };
        assert!(accepts(&model, &many, &call(&model, "t2047", &json!({"p7": 1}))));
    }
}

#[test]
fn a_strict_tool_is_kept_to_in_a_message_that_is_continued() {
    for model in models(&SPECIALS).filter(|model| model.most_calls() > 1) {
        let mut conversation = Conversation { continue_final_message: true, ..question() };
        conversation.tools[0]["function"]["strict"] = true.into();
        conversation.messages.push(Message::new(Role::Assistant, "I will"));
        let output = format!(" write.{}", model.written_calls(1));
        assert!(accepts(&model, &conversation, &output), "{output}");
        assert!(!accepts(&model, &conversation, &output.replace("-7", "true")), "{output}");
    }
}

#[test]
fn markup_within_a_formatted_answer_is_text() {
    let Some(model) = Model::real(TEMPLATES[0], &SPECIALS) else { return };
    let conversation = Conversation { response_format: ResponseFormat::JsonObject, ..question() };
    let output = r#"{"a": "<tool_call>{", ":": "<tool_call>{\"name\": \"write\"}"}"#;
    let xml = Model::real(TEMPLATES[1], &SPECIALS).unwrap();
    for (model, output) in [(model, output), (xml, r#"{"a": " <function=write></function>"}"#)] {
        let answer = model.parse(model.template.prepare(&conversation).unwrap().parser, &model.encode(output));
        assert_eq!((answer.text.as_str(), answer.calls.len()), (output, 0));
    }
}
