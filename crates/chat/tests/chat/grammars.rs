//! The grammars, run by llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use pyrosome_chat::{Conversation, ResponseFormat, ToolChoice};
use serde_json::{Value, json};

use crate::model::{Answer, FAMILIES, Model, SPECIALS, question, tool};

pub fn matcher(model: &Model, conversation: &Conversation) -> Matcher {
    compile(model, model.template.prepare(conversation).unwrap().grammar.unwrap())
}

pub fn compile(model: &Model, grammar: String) -> Matcher {
    let mark =
        |(token, bytes): (usize, &Vec<u8>)| if token > 255 { [&[0xFF], &bytes[..]].concat() } else { bytes.clone() };
    let words: Vec<_> = model.tokens.iter().enumerate().map(mark).collect();
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, words.len() as u32 - 1), &words);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new(&environment, InferenceCapabilities::default(), &[]).unwrap();
    // As the engine has them.
    let limits = factory.limits_mut();
    (limits.max_items_in_row, limits.step_max_items) = (20_000, 2_000_000);
    (limits.initial_lexer_fuel, limits.step_lexer_fuel) = (10_000_000, 5_000_000);
    let matcher = Matcher::new(factory.quiet().create_parser(TopLevelGrammar::from_lark(grammar.clone())));
    assert_eq!(matcher.get_error(), None, "{grammar}");
    matcher
}

pub fn accepts(model: &Model, conversation: &Conversation, output: &str) -> bool {
    allows(matcher(model, conversation), model, output)
}

pub fn allows(matcher: Matcher, model: &Model, output: &str) -> bool {
    allows_tokens(matcher, model, &model.encode(output))
}

pub fn allows_tokens(mut matcher: Matcher, model: &Model, tokens: &[u32]) -> bool {
    let end = model.tokens.len() as u32 - 1;
    tokens.iter().copied().chain([end]).all(|token| {
        matcher.compute_mask_or_eos().unwrap().is_allowed(token)
            && (token == end || matcher.consume_token(token).is_ok())
    })
}

/// The answers of a model that picks any allowed token.
pub fn walks(model: &Model, conversation: &Conversation) -> Vec<Answer> {
    let (start, end) = (matcher(model, conversation), model.tokens.len() as u32 - 1);
    let mut state = 0x5eed_u64;
    let mut walk = |_| {
        let (mut matcher, mut tokens) = (start.clone(), Vec::new());
        loop {
            let allowed = matcher.compute_mask_or_eos().unwrap().to_list();
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let token = allowed[(state >> 33) as usize % allowed.len()];
            if token == end {
                return model.parse(model.template.prepare(conversation).unwrap().parser, &tokens);
            }
            matcher.consume_token(token).unwrap();
            tokens.push(token);
            assert!(tokens.len() < 5000, "the answer does not end");
        }
    };
    (0..8).map(&mut walk).collect()
}

/// One template of each format.
pub fn models(specials: &[&str]) -> impl Iterator<Item = Model> {
    let firsts =
        FAMILIES.into_iter().filter(|family| FAMILIES.iter().find(|other| other.1 == family.1) == Some(family));
    firsts.filter_map(|(name, _)| Model::real(name, specials))
}

pub fn choosing(tool_choice: ToolChoice) -> Conversation {
    Conversation { tool_choice, ..question() }
}

/// A plain answer in the model's markup.
fn saying(model: &Model, text: &str) -> String {
    let start = if model.format == "Harmony" { "<|channel|>final<|message|>" } else { "" };
    [start, text].concat()
}

#[test]
fn tool_choice_accepts_what_templates_write_and_refuses_the_rest() {
    for model in models(&SPECIALS).chain(models(&[])) {
        let (one, most, text) =
            (model.written_calls(1), model.written_calls(model.most_calls()), saying(&model, "No <b>."));
        let (required, none) = (choosing(ToolChoice::Required), choosing(ToolChoice::None));
        let named = |name: &str| choosing(ToolChoice::Named(name.into()));
        let mut strict = question();
        strict.tools[0]["function"]["strict"] = true.into();
        let wrong = one.replace("-7", "true");
        let cases = [
            (&required, &most, true),
            (&required, &text, false),
            (&required, &wrong, false),
            (&required, &one.replace("write", "wrote"), false),
            (&Conversation { parallel_tool_calls: false, ..required.clone() }, &most, one == most),
            (&named("write"), &one, true),
            (&named("write_all"), &one, false),
            (&none, &text, true),
            (&none, &one, false),
            (&strict, &text, true),
            (&strict, &most, true),
            (&strict, &wrong, false),
        ];
        for (index, (conversation, output, expected)) in cases.into_iter().enumerate() {
            assert_eq!(accepts(&model, conversation, output), expected, "case {index}: {output}");
        }
        assert!(model.template.prepare(&question()).unwrap().grammar.is_none());
    }
}

pub fn finite() -> Value {
    json!({"type": "object", "required": ["word", "code", "size", "list", "maybe"],
        "$defs": {"point": {"type": "object", "properties": {"up": {"type": "boolean"}}, "required": ["up"]}},
        "properties": {
            "word": {"type": "string", "minLength": 1, "maxLength": 4},
            "code": {"type": "string", "pattern": "^\\d{2}/$"},
            "unit": {"enum": ["1", "1a", 2]},
            "size": {"type": "integer", "minimum": -3, "maximum": 12},
            "list": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "maybe": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    }})
}

pub fn fits_finite(value: &Value) -> bool {
    let is_point = |point: &Value| [json!({"up": true}), json!({"up": false})].contains(point);
    value.as_object().unwrap().keys().all(|key| finite()["properties"].get(key).is_some())
        && value["word"].as_str().is_some_and(|word| (1..=4).contains(&word.chars().count()))
        && value["code"].as_str().is_some_and(|code| matches!(code.as_bytes(), [b'0'..=b'9', b'0'..=b'9', b'/']))
        && value.get("unit").is_none_or(|unit| [json!("1"), json!("1a"), json!(2)].contains(unit))
        && value["size"].as_f64().is_some_and(|size| size.fract() == 0.0 && (-3.0..=12.0).contains(&size))
        && value["list"].as_array().is_some_and(|list| list.len() <= 2 && list.iter().all(is_point))
        && value.get("maybe").is_some_and(|maybe| maybe.is_null() || is_point(maybe))
}

#[test]
fn random_walks_end_in_calls_and_answers_that_fit_the_schema() {
    for model in models(&SPECIALS) {
        let format = model.format;
        let tools = vec![tool("f", finite()), tool("f_2", Value::Null)];
        for answer in walks(&model, &Conversation { tools, ..choosing(ToolChoice::Required) }) {
            let fits = |call: &Value| (call[0] == "f" && fits_finite(&call[1])) || *call == json!(["f_2", {}]);
            let calls = answer.parsed_calls();
            assert!(!calls.is_empty() && calls.iter().all(fits) && answer.text.is_empty(), "{format}: {answer:?}");
        }
        let response_format = ResponseFormat::JsonSchema(finite());
        for answer in walks(&model, &Conversation { response_format, tools: Vec::new(), ..question() }) {
            assert!(fits_finite(&serde_json::from_str(&answer.text).unwrap()), "{format}: {answer:?}");
        }
    }
}

#[test]
fn reasoning_may_come_before_a_constrained_answer() {
    let cases = [
        ("Qwen-Qwen3-0.6B", "<think>\n{ <b> </think>\n\n", true),
        ("Qwen3.5-4B", "Hm.\n</think>\n\n", false),
        ("GLM-4.6", "\n<think>Hm.</think>\n", true),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]", true),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", true),
    ];
    for (name, reasoning, is_optional) in cases {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        let (call, object) = (model.written_calls(1), saying(&model, "{\n  \"any\": [1]\n}"));
        let in_json = Conversation { response_format: ResponseFormat::JsonObject, ..question() };
        for (mut conversation, output) in
            [(choosing(ToolChoice::Required), &call), (in_json.clone(), &call), (in_json, &object)]
        {
            assert!(!accepts(&model, &conversation, &format!("{reasoning}{output}")), "{name}");
            conversation.reasoning.enabled = Some(true);
            assert!(accepts(&model, &conversation, &format!("{reasoning}{output}")), "{name}: {output}");
            assert!(!accepts(&model, &conversation, &format!("{reasoning}{}", saying(&model, "[1]"))), "{name}");
            assert_eq!(accepts(&model, &conversation, output), is_optional, "{name}");
        }
    }
}

#[test]
fn a_schema_that_every_parameter_repeats_is_written_once() {
    let Some(model) = Model::real("Qwen3-Coder", &SPECIALS) else { return };
    let list = json!({"type": "array", "items": {"$ref": "#/$defs/word"}});
    let properties: Value = (0..200).map(|index| (format!("list_{index}"), list.clone())).collect();
    let word = json!({"type": "string", "description": "x".repeat(100_000)});
    let tools = vec![tool("f", json!({"type": "object", "properties": properties, "$defs": {"word": word}}))];
    let prepared = model.template.prepare(&Conversation { tools, ..choosing(ToolChoice::Required) });
    assert!(prepared.unwrap().grammar.unwrap().len() < 100_000);
}
