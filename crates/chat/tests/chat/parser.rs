use pyrosome_chat::{Conversation, Delta, Parser};
use serde_json::{Value, json};

use crate::fuzzing::Fuzzer;
use crate::grammars::models;
use crate::model::{Answer, FAMILIES, Model, SPECIALS, calls, question};

const CHATML: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}";

fn parser(model: &Model, conversation: &Conversation) -> Parser {
    model.template.prepare(conversation).unwrap().parser
}

/// The answer, which must be the same whether `output` comes byte by byte or between special tokens at once.
pub fn read(model: &Model, parser: impl Fn() -> Parser, output: &str) -> Answer {
    let tokens = model.encode(output);
    let (mut at_once, mut whole) = (parser(), Answer::default());
    for run in tokens.chunk_by(|first, second| *first < 256 && *second < 256) {
        let bytes: Vec<u8> = run.iter().flat_map(|&token| model.tokens[token as usize].clone()).collect();
        whole.add(at_once.push(&bytes, run[0] > 255));
    }
    whole.add(at_once.finish());
    assert_eq!(model.parse(parser(), &tokens), whole, "{output}");
    whole
}

#[test]
fn calls_that_real_templates_write_are_read_back() {
    for (name, format) in FAMILIES {
        for specials in [&SPECIALS[..], &[]] {
            let Some(model) = Model::real(name, specials) else { return };
            let (count, output) = (model.most_calls(), model.written_calls(model.most_calls()));
            let answer = read(&model, || parser(&model, &question()), &output);
            assert_eq!(
                (answer.parsed_calls(), answer.text.as_str()),
                (calls()[..count].to_vec(), ""),
                "{name}: {output}"
            );
            assert_eq!(read(&model, || parser(&model, &question()).with_whole_calls(), &output), answer, "{name}");

            // Cut in the midst of its first value, a call has streamed that far, or is all there as text.
            let cut = &output[..output.find("你好").unwrap()];
            let streamed = model.parse(parser(&model, &question()), &model.encode(cut));
            assert!(streamed.calls[0].1.ends_with(r#"if a < b {\n\t\""#), "{name}: {streamed:?}");
            let held = model.parse(parser(&model, &question()).with_whole_calls(), &model.encode(cut));
            assert!(held.calls.is_empty() && (held.text == cut || format == "Harmony"), "{name}: {held:?}");
        }
    }
}

#[test]
fn an_answer_that_is_cut_anywhere_shows_no_fragment_of_a_marker() {
    let mut conversation = question();
    conversation.reasoning.enabled = Some(true);
    for model in models(&SPECIALS).chain(models(&[])) {
        let format = model.format;
        let start = match format {
            "Harmony" => "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
            _ if model.prompt(&conversation).trim_end().ends_with("<think>") => "Hm</think>",
            "Llama 3" => "",
            _ => "<think>Hm</think>Yes",
        };
        let tokens = model.encode(&[start, &model.written_calls(model.most_calls())].concat());
        let fresh = parser(&model, &conversation);
        let whole = model.parse(fresh.clone(), &tokens);
        for (cut, whole_calls) in (0..tokens.len()).flat_map(|cut| [(cut, false), (cut, true)]) {
            let mut parser = if whole_calls { fresh.clone().with_whole_calls() } else { fresh.clone() };
            let mut answer = Answer::default();
            tokens[..cut].iter().for_each(|&token| answer.add(parser.push(&model.tokens[token as usize], token > 255)));
            answer.add(parser.cut());
            // Until it names a tool, Llama's JSON may be an answer.
            let may_be_json = format == "Llama 3" && r#"{"name": "write""#.starts_with(&answer.text);
            assert!("Yes".starts_with(&answer.text) || may_be_json, "{format}: {answer:?}");
            assert!("Hm".starts_with(&answer.reasoning), "{format}: {answer:?}");
            for (call, whole) in answer.calls.iter().zip(&whole.calls) {
                assert!(call == whole || (!whole_calls && whole.1.starts_with(&call.1)), "{format}: {answer:?}");
            }
        }
    }
}

#[test]
fn a_call_is_found_wherever_the_text_is_split() {
    let model = Model::new(CHATML, &[]).unwrap();
    let output = r#"Sure.<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>"#.as_bytes();
    for cut in 0..=output.len() {
        let (mut parser, mut answer) = (parser(&model, &question()), Answer::default());
        [&output[..cut], &output[cut..]].into_iter().for_each(|piece| answer.add(parser.push(piece, false)));
        answer.add(parser.finish());
        assert_eq!((answer.text.as_str(), answer.parsed_calls()), ("Sure.", vec![json!(["f", {"a": 1}])]));
    }
}

#[test]
fn what_models_write_besides_is_understood() {
    let f = || json!([["f", {"a": 1}]]);
    let none = || json!([]);
    let cases = [
        (
            "Qwen-Qwen3-0.6B",
            vec![
                (
                    "<think>\nHm <tool_call>.\n\nSo\n</think>\n\nA <b> <think>\n",
                    "Hm <tool_call>.\n\nSo",
                    "A <b> <think>\n",
                    none(),
                ),
                (" \n<th", "", " \n<th", none()),
                ("A\n<tool_call>{\"arguments\": {\"a\": 1}, \"name\": \"f\"}</tool_call>\nB", "", "AB", f()),
                (r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#, "", "", f()),
                (r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, "", "", f()),
                (r#"<tool_call>{"name": "f"}</tool_call>"#, "", "", json!([["f", {}]])),
                (
                    "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n</tool_call>\\ud83e\\udd91\"}}",
                    "",
                    "",
                    json!([["f", {"a": "\n</tool_call>🦑"}]]),
                ),
                ("Use <tool_call> tags", "", "Use <tool_call> tags", none()),
                (
                    r#"<tool_call>{"name": "f", "arguments": {a: 1}}</tool_call>"#,
                    "",
                    r#"<tool_call>{"name": "f", "arguments": {a: 1}}</tool_call>"#,
                    none(),
                ),
            ],
        ),
        (
            "Qwen3.5-4B",
            vec![
                ("Hm.\n</think>\n\nA", "Hm.", "A", none()),
                ("Unfinished", "Unfinished", "", none()),
                ("</think><function=f>\n<parameter=a>1</parameter>\n</function>\n</tool_call>", "", "", f()),
                (
                    "</think><tool_call><function=write><parameter=count>many</parameter><parameter=note>5</parameter></tool_call>",
                    "",
                    "",
                    json!([["write", {"count": "many", "note": "5"}]]),
                ),
            ],
        ),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            vec![
                (
                    r#"<|python_tag|>{"type": "function", "name": "write_all", "parameters": {}}; {"name": "write_all"}"#,
                    "",
                    "",
                    json!([["write_all", {}], ["write_all", {}]]),
                ),
                (r#"{"name": "Zürich", "parameters": {}}"#, "", r#"{"name": "Zürich", "parameters": {}}"#, none()),
                (r#"{"name": "write", "kind": "verb"}"#, "", r#"{"name": "write", "kind": "verb"}"#, none()),
            ],
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            vec![(r#"[THINK]Hm[/THINK]A [1][TOOL_CALLS]f[ARGS]{"a": 1}"#, "Hm", "A [1]", f())],
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            vec![
                ("<think>Hm</think><response>A</response>", "Hm", "A", none()),
                (r#"<tool_call>[{"name": "f", "arguments": {"a": 1}}]"#, "", "", f()),
            ],
        ),
        (
            "Kimi-K2-Thinking",
            vec![
                (r#"<|tool_call_begin|>write_all<|tool_call_argument_begin|>{}"#, "", "", json!([["write_all", {}]])),
                (
                    "<think>Hm</think><|tool_calls_section_begin|> <|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|><|tool_call_end|>",
                    "Hm",
                    "",
                    json!([["f", {}]]),
                ),
            ],
        ),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
            vec![("</think><｜tool▁call▁begin｜>tool<｜tool▁sep｜>write_all\n{}", "", "", json!([["write_all", {}]]))],
        ),
        ("Mistral-Small-3.2-24B-Instruct-2506", vec![(r#"[TOOL_CALLS]f{"a": 1}"#, "", "", f())]),
        (
            "GLM-4.7-Flash",
            vec![("Hm</think>A<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", "Hm", "A", f())],
        ),
        (
            "openai-gpt-oss-120b",
            vec![
                (
                    "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>A",
                    "Hm",
                    "A",
                    none(),
                ),
                (
                    r#"<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}"#,
                    "",
                    "A",
                    f(),
                ),
                ("<|channel|>analysis to=python code<|message|>print(1)", "", "python print(1)", none()),
                ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>fin", "Hm", "", none()),
                ("No header", "", "No header", none()),
            ],
        ),
    ];
    let mut conversation = question();
    conversation.reasoning.enabled = Some(true);
    for (name, cases) in cases {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        for (output, reasoning, text, calls) in cases {
            let answer = read(&model, || parser(&model, &conversation), output);
            assert_eq!(
                (&*answer.reasoning, &*answer.text, json!(answer.parsed_calls())),
                (reasoning, text, calls),
                "{output}"
            );
        }
    }
}

#[test]
fn a_spelled_special_token_is_text() {
    let Some(model) = Model::real("openai-gpt-oss-120b", &SPECIALS) else { return };
    let mut tokens = model.encode("<|channel|>final<|message|>");
    tokens.extend(b"a<|end|>b".map(u32::from));
    assert_eq!(model.parse(parser(&model, &question()), &tokens).text, "a<|end|>b");
}

/// Whatever is done to a call, it is read as JSON reads it or kept as text.
#[test]
fn damaged_calls_are_valid_or_text() {
    let model = Model::new(CHATML, &[]).unwrap();
    let arguments = r#"{"a":[1.5e3,{"b":null},true],"c":"\u00e9\n"}"#;
    for position in 1..arguments.len() - 1 {
        for replacement in ["", "\"", ",", "]", "0", "999", "\\"] {
            let damaged = [&arguments[..position], replacement, &arguments[position + 1..]].concat();
            let output = format!(r#"<tool_call>{{"name":"f","arguments":{damaged}"#);
            let answer = model.parse(parser(&model, &question()).with_whole_calls(), &model.encode(&output));
            match serde_json::Deserializer::from_str(&damaged).into_iter::<Value>().next().unwrap() {
                Ok(value) => assert_eq!(answer.parsed_calls(), [json!(["f", value])], "{damaged}"),
                Err(_) => assert_eq!(answer, Answer { text: output, ..Answer::default() }),
            }
        }
    }
}

#[test]
fn fuzzed_calls_of_every_family_read_the_same_in_any_pieces_and_are_json() {
    for (name, _) in FAMILIES {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        let (sound, question) = (model.written_calls(model.most_calls()), question());
        let taken = Fuzzer::run(sound.as_bytes(), sound.len(), 15, |bytes| {
            let answer = read(&model, || parser(&model, &question).with_whole_calls(), &String::from_utf8_lossy(bytes));
            model.parse(parser(&model, &question), &bytes.iter().map(|&byte| byte.into()).collect::<Vec<_>>());
            !answer.parsed_calls().is_empty()
        });
        assert!(taken > 0.0, "{name}");
    }
}

#[test]
fn stop_strings_and_a_single_call_end_the_answer() {
    let model = Model::new(CHATML, &[]).unwrap();
    let call = r#"<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>"#;
    let mut stopping = parser(&model, &question()).with_stop(vec!["never".into(), "END".into()]);
    let mut answer = Answer::default();
    answer.add(stopping.push(format!("<think>END</think>E{call}ND END more").as_bytes(), false));
    assert_eq!((&*answer.reasoning, &*answer.text, answer.calls.len()), ("END", "END ", 1));
    assert_eq!((stopping.finish(), stopping.stop_string()), (Vec::new(), Some("END")));

    let mut single = parser(&model, &Conversation { parallel_tool_calls: false, ..question() });
    assert_eq!(single.push(call.repeat(2).as_bytes(), false).len(), 2);
    assert!(single.stopped() && single.stop_string().is_none());

    let mut plain = Parser::plain();
    assert_eq!(plain.push(b" <think> ", false), [Delta::Text(" <think> ".into())]);
    assert_eq!(plain.push(b"<s>", true), []);
}
