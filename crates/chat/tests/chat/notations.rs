//! Each way of writing arguments or a turn that is neither JSON in a tag nor plain tagged pairs.

use pyrosome_chat::{Conversation, Message, ResponseFormat, Role, ToolCall, ToolChoice};
use serde_json::{Value, json};

use crate::grammars::{accepts, choosing, finite, fits_finite, walks};
use crate::model::{Answer, Model, QUESTION, calls, question, tool};
use crate::parser::read;
use crate::{fuzzing::Fuzzer, support, text};

pub struct Notation {
    pub template: &'static str,
    specials: &'static [&'static str],
    /// What its calls start with, and the token that ends the turn.
    bounds: [&'static str; 2],
    /// Around the text of an answer.
    text: [&'static str; 2],
    /// What ends a value.
    pub closers: &'static [&'static str],
}

/// The first five differ in their arguments, and the others in their turns.
pub const NOTATIONS: [Notation; 8] = [
    Notation {
        template: "google-gemma-4-31B-it",
        specials: &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>"],
        bounds: ["<|tool_call>", "<|tool_response>"],
        text: ["", ""],
        closers: &["<|\"|>", ":"],
    },
    Notation {
        template: "deepseek-ai-DeepSeek-V3.2",
        specials: &["｜DSML｜"],
        bounds: ["<｜DSML｜function_calls>", "<｜end▁of▁sentence｜>"],
        text: ["", ""],
        closers: &["</｜DSML｜parameter>"],
    },
    Notation {
        template: "MiniMax-M3",
        specials: &["]<]minimax[>["],
        bounds: ["]<]minimax[>[<tool_call>", "[e~["],
        text: ["", ""],
        closers: &["]<]minimax[>[</", "/"],
    },
    Notation {
        template: "openbmb-MiniCPM5-1B",
        specials: &[],
        bounds: ["<function name=", "<|im_end|>"],
        text: ["", ""],
        closers: &["</param>", "<![CDATA[", "]]></param>", "'"],
    },
    Notation {
        template: "LFM2.5-8B-A1B",
        specials: &["<|tool_call_start|>", "<|tool_call_end|>"],
        bounds: ["<|tool_call_start|>", "<|im_end|>"],
        text: ["", ""],
        closers: &["'", ")", "\\'"],
    },
    Notation {
        template: "Kimi-K3",
        specials: &["<|open|>", "<|close|>", "<|sep|>"],
        bounds: ["<|close|>response", "<|end_of_msg|>"],
        text: ["", "<|close|>response<|sep|><|close|>message<|sep|>"],
        closers: &[],
    },
    Notation {
        template: "muse-glimmer",
        specials: &["<|start|>", "<|message|>", "<|eom|>"],
        bounds: [" to=", "<|eot|>"],
        text: [" to=user<|message|>", ""],
        closers: &[],
    },
    Notation {
        template: "Cohere2MoE",
        specials: &["<|START_ACTION|>", "<|END_ACTION|>", "<|START_TEXT|>", "<|END_TEXT|>"],
        bounds: ["<|START_ACTION|>", "<|END_OF_TURN_TOKEN|>"],
        text: ["<|START_TEXT|>", "<|END_TEXT|>"],
        closers: &[],
    },
];

impl Notation {
    /// None without the reference files.
    pub fn model(&self) -> Option<Model> {
        let source =
            std::fs::read_to_string(support::peers()?.join(format!("src/models/templates/{}.jinja", self.template)));
        Some(
            Model::with_ends(&source.unwrap(), &[self.specials, &self.bounds[1..]].concat(), &self.bounds[1..])
                .unwrap(),
        )
    }

    /// The tokens that the template writes for a call. Special-token text in its arguments is spelled.
    pub fn call(&self, model: &Model, name: &str, arguments: &Value) -> Vec<u32> {
        let mut conversation = question();
        let mut turn = Message::new(Role::Assistant, "");
        turn.tool_calls.push(ToolCall::new(None, name, arguments.clone()));
        conversation.messages.extend([turn, Message::new(Role::Tool, "Done.")]);
        let mut spans = model.template.prepare(&conversation).unwrap().spans;
        spans.drain(..spans.iter().rposition(|span| span.text.contains(QUESTION)).unwrap());
        let first = spans[0].text.rsplit_once(QUESTION).unwrap().1;
        spans[0].text = first[first.find(self.bounds[0]).unwrap()..].to_owned();
        let tokens = spans.iter().flat_map(|span| match span.literal {
            true => span.text.bytes().map(u32::from).collect(),
            false => model.encode(&span.text),
        });
        let end = model.encode(self.bounds[1])[0];
        tokens.take_while(|token| *token != end).collect()
    }
}

fn models() -> impl Iterator<Item = (&'static Notation, Model)> {
    NOTATIONS.iter().filter_map(|notation| Some((notation, notation.model()?)))
}

#[test]
fn a_string_streams_and_may_hold_special_tokens_of_the_syntax() {
    for (notation, model) in models() {
        let name = notation.template;
        let arguments = json!({"text": format!("a{}b你好", notation.specials.concat())});
        let (tokens, parser) =
            (notation.call(&model, "write", &arguments), model.template.prepare(&question()).unwrap().parser);
        assert_eq!(model.parse(parser.clone(), &tokens).parsed_calls(), [json!(["write", arguments])], "{name}");
        let cut = tokens.windows(3).position(|three| three == model.encode("好")).unwrap();
        assert!(model.parse(parser, &tokens[..cut]).calls[0].1.ends_with("b你"), "{name}");
    }
}

#[test]
fn a_call_that_is_cut_or_damaged_shows_no_markup_and_no_broken_json() {
    for (notation, model) in models() {
        let (name, fresh) = (notation.template, model.template.prepare(&question()).unwrap().parser);
        let tokens = notation.call(&model, "write", &calls()[0][1]);
        let whole = model.parse(fresh.clone(), &tokens);
        let (mut parser, mut so_far) = (fresh.clone(), Answer::default());
        for &token in &tokens {
            so_far.add(parser.push(&model.tokens[token as usize], token > 255));
            assert!(parser.clone().cut().is_empty() && so_far.text.is_empty(), "{name}: {so_far:?}");
        }
        assert_eq!(so_far, whole);
        let sound: Vec<u8> = tokens.iter().flat_map(|&token| model.tokens[token as usize].clone()).collect();
        let taken = Fuzzer::run(&sound, sound.len(), 30, |bytes| {
            !read(&model, || fresh.clone().with_whole_calls(), &String::from_utf8_lossy(bytes))
                .parsed_calls()
                .is_empty()
        });
        assert!(taken > 0.0, "{name}");
    }
}

#[test]
fn text_in_its_markup_is_read_constrained_and_continued() {
    for (notation, model) in models() {
        let (name, [open, close]) = (notation.template, notation.text);
        let in_json = Conversation { response_format: ResponseFormat::JsonObject, ..question() };
        for (conversation, said) in [(choosing(ToolChoice::None), "No <b>."), (in_json, r#"{"a": 1}"#)] {
            let output = [open, said, close].concat();
            assert!(accepts(&model, &conversation, &output), "{name}: {output}");
            let answer = read(&model, || model.template.prepare(&conversation).unwrap().parser, &output);
            assert_eq!(answer, Answer { text: said.into(), ..Answer::default() }, "{name}");
        }
        let mut continued = Conversation { continue_final_message: true, ..question() };
        continued.messages.push(Message::new(Role::Assistant, "It is"));
        let prepared = model.template.prepare(&continued).unwrap();
        assert!(text(&prepared.spans).ends_with("It is"), "{name}");
        assert_eq!(model.parse(prepared.parser, &model.encode(&[" 7", close].concat())).text, " 7", "{name}");
    }
}

#[test]
fn random_walks_end_in_calls_that_fit_the_schema() {
    // Those before have the test of many schemas.
    for (notation, model) in models().skip(5) {
        let tools = vec![tool("s", finite()), tool("self_2", Value::Null)];
        for answer in walks(&model, &Conversation { tools, ..choosing(ToolChoice::Required) }) {
            let fits = |call: &Value| (call[0] == "s" && fits_finite(&call[1])) || *call == json!(["self_2", {}]);
            let calls = answer.parsed_calls();
            assert!(
                !calls.is_empty() && calls.iter().all(fits) && answer.text.is_empty(),
                "{}: {answer:?}",
                notation.template
            );
        }
    }
}

#[test]
fn what_models_write_besides_is_understood() {
    let cases = [
        (
            0,
            r#"<|tool_call>call:write{ text : "a", tags: [<|"|>b<|"|>], note: null }"#,
            json!({"text": "a", "tags": ["b"], "note": null}),
        ),
        (
            1,
            r#"<｜DSML｜invoke name="write"><｜DSML｜parameter name="count">3</｜DSML｜parameter></｜DSML｜invoke>"#,
            json!({"count": 3}),
        ),
        (
            1,
            r#"<｜DSML｜invoke name="write"><｜DSML｜parameter name="note" string="true">null</｜DSML｜parameter></｜DSML｜invoke>"#,
            json!({"note": "null"}),
        ),
        (
            3,
            r#"<function name="write"><param name="text"><![CDATA[</param>]]></param></function>"#,
            json!({"text": "</param>"}),
        ),
        (
            4,
            r#"<|tool_call_start|>[write(text="a\n\x41\", b", tags=['it\'s'])]"#,
            json!({"text": "a\nA\", b", "tags": ["it's"]}),
        ),
    ];
    for (index, output, arguments) in cases {
        let Some(model) = NOTATIONS[index].model() else { return };
        let answer = read(&model, || model.template.prepare(&question()).unwrap().parser, output);
        assert_eq!((answer.parsed_calls(), &*answer.text), (vec![json!(["write", arguments])], ""), "{output}");
    }
}
