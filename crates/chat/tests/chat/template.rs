use std::fs;

use pyrosome_chat::{Error, Template};
use pyrosome_vocab::{Span, Tokenizer};
use serde_json::{Value, json};

use crate::{support, text};

fn template(source: Option<&str>) -> Result<Template, Error> {
    let folder = tempfile::tempdir().unwrap();
    let end = json!({"id": 0, "content": "<end>", "special": true,
                     "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = json!({"added_tokens": [end], "model": {"type": "BPE", "vocab": {"<end>": 0}, "merges": []}});
    let config = json!({"eos_token": "<end>", "chat_template": source});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Template::new(Tokenizer::open(folder.path(), support::worker).unwrap().vocabulary())
}

fn render(source: &str, content: Value) -> Result<Vec<Span>, Error> {
    let arguments = json!({"extra": content});
    template(Some(source))?.render(&[json!({"role": "user", "content": content})], arguments.as_object().unwrap())
}

/// The prompt with its literal spans in brackets.
fn bracketed(source: &str, content: Value) -> String {
    let show = |span: Span| if span.literal { format!("[{}]", span.text) } else { span.text };
    render(source, content).unwrap().into_iter().map(show).collect()
}

#[test]
fn renders_in_the_dialect_of_transformers() {
    let cases = [
        ("  {% if add_generation_prompt %}\r\na\n  {% endif %}\nb\n", "a\nb"),
        ("{{ ' a,b '.strip().split(',')[-1].upper() }}{{ bos_token }}{{ eos_token }}", "B<end>"),
        ("{{ tools is none }} {{ tools is iterable }} {{ messages[0].get('name') }}", "True False None"),
        ("a {%- generation -%} b {%- endgeneration %}", "ab"),
        ("{{ strftime_now('%Y %%') | length }}", "6"),
        ("{{ extra | tojson }}", r#"{"z": [1, 2.0, 1e-07, null], "a": "é&'\n", "e": {}}"#),
        (
            "{{ extra | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
            r#"{"a":"\u00e9&'\n","e":{},"z":[1,2.0,1e-07,null]}"#,
        ),
        ("{{ {'a': [true], 'b': []} | tojson(indent=2) }}", "{\n  \"a\": [\n    true\n  ],\n  \"b\": []\n}"),
    ];
    for (source, expected) in cases {
        let spans = render(source, json!({"z": [1, 2.0, 1e-7, null], "a": "é&'\n", "e": {}})).unwrap();
        assert_eq!(text(&spans), expected, "{source}");
    }
}

#[test]
fn special_token_text_from_the_user_is_literal() {
    assert_eq!(bracketed("{{ messages[0].content | trim }}<end>", json!(" a<end>b ")), "a[<end>]b<end>");
    assert_eq!(
        bracketed("{{ extra | tojson(ensure_ascii=true) }}", json!({"<end>": "<end>"})),
        r#"{"[<end>]": "[<end>]"}"#
    );
    assert_eq!(bracketed("{{ extra | map('trim') | join }}", json!(["<en ", "d>"])), "[<]end>");
    assert_eq!(bracketed("{{ extra }}<end>", json!("\u{fdd0}")), "[\u{fdd0}]<end>");
}

#[test]
fn failures_are_told_apart() {
    assert!(matches!(template(None), Err(Error::NoTemplate)));
    assert!(matches!(template(Some("{% if %}")), Err(Error::InvalidTemplate { .. })));
    let failure = |source| render(source, json!("x".repeat(1 << 20))).unwrap_err();
    assert!(
        matches!(failure("{{ raise_exception('no\nsystem') }}"), Error::Refused { reason } if reason == "no system")
    );
    assert!(matches!(failure("{{ extra + none }}"), Error::Failed { .. }));
    assert!(matches!(failure("{{ strftime_now('%Q') }}"), Error::Failed { .. }));
    assert!(matches!(failure("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), Error::Failed { .. }));
    assert!(matches!(failure("{% for _ in range(9) %}{{ extra }}{% endfor %}"), Error::TooLong { .. }));
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% set c = b %}{% endfor %}{% endfor %}";
    assert!(matches!(failure(endless), Error::Endless));
}
