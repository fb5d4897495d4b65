//! Patterns, bounds and grammars allow exactly the texts that they should.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use pyrosome_chat::{Conversation, ResponseFormat};
use serde_json::json;

use crate::grammars::{allows, matcher};
use crate::model::{Model, question};
use crate::support::peers;

fn checker(model: &Model, response_format: ResponseFormat) -> impl Fn(&str) -> bool {
    let start = matcher(model, &Conversation { response_format, tools: Vec::new(), ..question() });
    move |text| allows(start.clone(), model, text)
}

fn model() -> Model {
    Model::new("{% for m in messages %}{{ m.content }}{% endfor %}", &[]).unwrap()
}

#[test]
fn patterns_match_the_short_texts_that_pythons_do() {
    let Some(peers) = peers() else { return };
    let patterns = [
        r"\ba\b",
        r"a\B|\B\.",
        r"^a|1$",
        r"(^|\.)a*($|1)",
        r"^(?!\.)(?!.*\.\.)[a.]+$",
        r"^(?=.*1)(?=.{2,3}$)\w+",
        r"(?!^a*$)^(a(?=1)|1|\b\W){1,3}$",
        r#"^[^"\d]?[\]a]{2}"#,
        r"(?i)^A(?:1|)\x2E?",
        r#"^(?P<quote>")\D*?$"#,
    ];
    let mut texts = vec![String::new()];
    for index in 0..(1 + 4 + 16 + 64) {
        texts.extend(['a', '1', '.', '"'].map(|last| format!("{}{last}", texts[index])));
    }
    let script = "import json, re, sys; p, t = json.load(sys.stdin); \
                  print([[int(bool(re.search(a, b))) for b in t] for a in p])";
    let mut python = Command::new(peers.join("env/bin/python"));
    let mut python = python.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    write!(python.stdin.take().unwrap(), "{}", json!([patterns, texts])).unwrap();
    let expected: Vec<Vec<u8>> = serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap();
    let model = model();
    for (index, pattern) in patterns.iter().enumerate() {
        let allows = checker(&model, ResponseFormat::JsonSchema(json!({"type": "string", "pattern": pattern})));
        for (text, &matches) in texts.iter().zip(&expected[index]) {
            assert_eq!(allows(&json!(text).to_string()), matches == 1, "{pattern} on {text}");
        }
    }
}

#[test]
fn a_number_can_be_written_exactly_if_it_is_within_its_bounds() {
    let numbers = [-3.4e38, -101.0, -9.5, -1.0, -0.05, 0.0, 1e-9, 0.5, 0.55, 1.0, 9.0, 10.0, 10.01, 199.0, 2e15, 1e200];
    let model = model();
    for (index, &least) in numbers.iter().enumerate() {
        for (&most, is_exclusive) in numbers[index..].iter().step_by(3).zip([false, true].into_iter().cycle()) {
            let keys = if is_exclusive { ["exclusiveMinimum", "exclusiveMaximum"] } else { ["minimum", "maximum"] };
            let is_within =
                |number| (least..=most).contains(&number) && !(is_exclusive && [least, most].contains(&number));
            for kind in ["number", "integer"] {
                let is_allowed = |number: f64| is_within(number) && (kind == "number" || number.fract() == 0.0);
                let plain = || numbers.into_iter().filter(|number: &f64| number.abs() < 1e30);
                if kind == "integer" && !plain().any(is_allowed) {
                    continue;
                }
                let allows =
                    checker(&model, ResponseFormat::JsonSchema(json!({"type": kind, keys[0]: least, keys[1]: most})));
                let scientific = numbers.into_iter().filter(|&number| kind == "number" && number != 0.0);
                let texts =
                    plain().map(|one| (one, one.to_string())).chain(scientific.map(|one| (one, format!("{one:e}"))));
                for (number, text) in texts {
                    assert_eq!(allows(&text), is_allowed(number), "{text} as {kind} in {keys:?} {least} {most}");
                }
            }
        }
    }
}

#[test]
fn the_grammars_of_llama_cpp_are_followed() {
    let Some(peers) = peers() else { return };
    let model = model();
    for (name, right, wrong) in [
        ("arithmetic", "a+(1*b2) = c\n", "a+(1 = c\n"),
        ("c", "int f(int a){return a+1;}", "int f(int a){return a+1}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O+\n", "1. e9 e5\n2. Nf3 O-O\n"),
        ("english", "It's one, or two.", "Zürich"),
        ("japanese", "こんにちは 世界", "hello"),
        ("json", r#"{"a": [1.5e3, "\u00e9é", {}], "b":null}"#, r#"{"a": [1,]}"#),
        ("json_arr", "[\n1,\ntrue]", "[1]"),
        ("list", "- one\n- two\n", "- one\ntwo\n"),
    ] {
        let source = fs::read_to_string(peers.join(format!("src/grammars/{name}.gbnf"))).unwrap();
        for source in [format!("\u{feff}{}", source.replace('\n', "\r\n")), source] {
            let allows = checker(&model, ResponseFormat::Grammar(source));
            assert!(allows(right) && !allows(wrong), "{name}");
        }
    }
    let doubling: String = (0..40).map(|level| format!("a{} ::= a{level} a{level}\n", level + 1)).collect();
    assert!(checker(&model, ResponseFormat::Grammar(format!("root ::= a40 | a1\na0 ::= [xy]\n{doubling}")))("xy"));
    // A lexer that takes the longest match would never leave the first repetition.
    let allows = checker(&model, ResponseFormat::Grammar(r#"root ::= [a-z]+ "a" | "(" root ")""#.into()));
    assert!(allows("(aba)") && !allows("(ab)"));
}
