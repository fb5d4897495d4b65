//! Schemas and grammars, as clients write them.

use super::puppet::{Puppet, plain_template};
use super::*;

const COMPLETIONS: &str = "/v1/completions";

fn serve<'h>(home: &'h Home, script: &str) -> Node<'h> {
    let folder = home.0.path().join("puppets");
    Puppet { template: plain_template(), script, cues: &[], specials: &[] }.write(&folder.join("puppet"));
    home.serve("a", &["--models-dir", folder.to_str().unwrap()])
}

fn request(path: &str, changes: Value) -> Value {
    let mut body = ask("puppet", "Hi", 200, changes);
    (body["temperature"], body["ignore_eos"]) = (0.into(), false.into());
    if path == COMPLETIONS {
        body["prompt"] = "Hi".into();
    }
    body
}

/// In the shapes of all dialects at once.
fn tool(name: &str, strict: bool, properties: Value) -> Value {
    let schema = json!({"type": "object", "properties": properties});
    let function = json!({"name": name, "strict": strict, "parameters": schema});
    json!({"function": function, "name": name, "strict": strict, "input_schema": schema})
}

fn refusal(node: &Node, path: &str, changes: Value) -> String {
    let response = post(node, path, request(path, changes));
    assert_eq!(response.status, 400, "{}", response.body);
    response.body
}

/// The model wants these arguments, and gets them whether the tool is forced, beside a strict one, or strict itself.
fn assert_called_with(arguments: Value, properties: Value) {
    let home = Home::new();
    let node = serve(&home, &format!("<tool_call>\n{{\"name\": \"send\", \"arguments\": {arguments}}}\n</tool_call>"));
    for (strict, choice) in [(false, "required"), (false, "auto"), (true, "required")] {
        let tools = [tool("send", strict, properties.clone()), tool("other", true, json!({}))];
        let answer = post(&node, CHAT, request(CHAT, json!({"tools": tools, "tool_choice": choice}))).json();
        let made = answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].as_str();
        assert_eq!(made, Some(arguments.to_string().as_str()), "{answer}");
    }
}

#[test]
fn an_object_that_lists_no_properties_takes_any() {
    assert_called_with(json!({"query": {"page": 2}}), json!({"query": {"type": "object", "properties": {}}}));
}

#[test]
fn patterns_are_read_as_javascript_reads_them() {
    let matching = |pattern: &str| json!({"type": "string", "pattern": pattern});
    assert_called_with(
        json!({"to": "ann@b.c", "who": "dear ann", "tag": "x y"}),
        json!({"to": matching(r"^(?!\.)[a-z]+@[a-z.]+$"), "who": matching(r"\bann\b"), "tag": matching(r"^[^[\]]+$")}),
    );
}

#[test]
fn an_integer_may_have_the_bounds_of_int64() {
    let integer = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    assert_called_with(json!({"id": i64::MIN}), json!({"id": integer}));
}

#[test]
fn a_number_may_have_the_bounds_of_float32() {
    let number = json!({"type": "number", "minimum": f32::MIN, "maximum": f32::MAX});
    assert_called_with(json!({"gain": 1.5e30}), json!({"gain": number}));
}

#[test]
fn a_tool_may_have_hundreds_of_optional_parameters() {
    assert_called_with(json!({"p599": 7}), (0..600).map(|index| (format!("p{index}"), json!({}))).collect());
}

#[test]
fn a_strict_tool_that_cannot_be_enforced_is_refused_by_name_in_every_dialect() {
    let home = Home::new();
    let node = serve(&home, "Free text.");
    for (schema, keyword) in [
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "string", "pattern": r"(a)\1"}), "pattern"),
    ] {
        for path in DIALECTS {
            let tools = |strict| {
                let mut tool = tool("measure", strict, json!({"size": schema}));
                tool["type"] = if path == MESSAGES { "custom" } else { "function" }.into();
                json!({"tools": [tool]})
            };
            let message = refusal(&node, path, tools(true));
            assert!(["measure", "#/properties/size", keyword].iter().all(|part| message.contains(part)), "{message}");
            assert_eq!(post(&node, path, request(path, tools(false))).status, 200);
        }
    }
}

#[test]
fn the_constraints_of_other_servers_are_enforced_in_chat_and_in_completions() {
    let home = Home::new();
    let node = serve(&home, "Free text.");
    let (schema, nested) = (json!({"enum": [[12]]}), "root ::= open \"12\" \"]\" | root \" \"\nopen ::= \"[\"");
    let forms = [
        ("json", schema.clone()),
        ("json", schema.to_string().into()),
        ("choice", json!(["[12]"])),
        ("regex", json!(r"\[(?=1)[12]2\]")),
        ("grammar", json!("# A list\r\nroot ::= \"[\" [1]{1} ( \"2\" ) \"]\"")),
        ("grammar", json!(nested)),
        ("grammar", json!("start: \"[\" N \"]\"\nN: /12/")),
    ];
    let mut requests = vec![
        json!({"json_schema": schema}),
        json!({"grammar": nested, "json_schema": null}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "grammar": ""}),
    ];
    for (name, value) in forms {
        requests.extend([json!({format!("guided_{name}"): value}), json!({"structured_outputs": {name: value}})]);
    }
    for path in [CHAT, COMPLETIONS] {
        for changes in &requests {
            let choice = &post(&node, path, request(path, changes.clone())).json()["choices"][0];
            let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap();
            assert_eq!(text.split_whitespace().collect::<String>(), "[12]", "{path}: {changes}");
        }
        for (changes, cause) in [
            (json!({"guided_choice": ["a"], "guided_regex": "a"}), "guided_choice"),
            (json!({"guided_choice": []}), "guided_choice"),
            (json!({"guided_regex": "(a"}), "never closed"),
            (json!({"grammar": "root ::= \"a\"\nb ::= missing"}), "line 2"),
            (json!({"grammar": "root ::= \"a\"", "grammar_lazy": true}), "grammar_lazy"),
            (json!({"structured_outputs": {"structural_tag": "{}"}}), "structured_outputs.structural_tag"),
        ] {
            let message = refusal(&node, path, changes);
            assert!(message.contains(cause), "{message}");
        }
    }
}

#[test]
fn a_custom_tool_keeps_to_its_regex() {
    let home = Home::new();
    let node = serve(&home, "<tool_call>\n{\"name\": \"pick\", \"arguments\": {\"input\": \"five\"}}\n</tool_call>");
    let format = json!({"type": "grammar", "syntax": "regex", "definition": "7{2}"});
    let changes = json!({"tools": [{"type": "custom", "name": "pick", "format": format}], "tool_choice": "required"});
    let answer = post(&node, RESPONSES, request(RESPONSES, changes)).json();
    assert_eq!(answer["output"][0]["input"], "77", "{answer}");
}

#[test]
fn a_custom_tool_keeps_to_its_lark_grammar() {
    let patch = "*** Begin\n+say \"a\\b\"\n+\n*** End";
    let home = Home::new();
    let call = json!({"name": "edit", "arguments": {"input": patch}}).to_string();
    let node =
        serve(&home, &format!("<tool_call>\n{}\n</tool_call>", call.replace(r#"":"#, r#"": "#).replace(',', ", ")));
    let changes = |grammar: &str, choice: &str| {
        let format = json!({"type": "grammar", "syntax": "lark", "definition": grammar});
        json!({"tools": [{"type": "custom", "name": "edit", "format": format}], "tool_choice": choice})
    };
    let lines = "start: \"*** Begin\" LF line+ \"*** End\" LF?\nline: \"+\" /(.*)/ LF -> added\n%import common.LF";
    for (grammar, input) in [(lines, patch), ("start: SEVEN ~ 2\nSEVEN: \"7\"", "77")] {
        let answer = post(&node, RESPONSES, request(RESPONSES, changes(grammar, "required"))).json();
        assert_eq!(answer["output"][0]["input"], input, "{answer}");
    }
    let message = refusal(&node, RESPONSES, changes("start: \"(\" start? \")\"", "auto"));
    assert_has(&message, &["tools[0].format.definition", "recursive"]);
}

fn lark_tool(grammar: &str) -> Value {
    json!({"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "lark", "definition": grammar}})
}

/// The tool in each item of a history that can bring it.
fn histories_with(tool: &Value) -> [Value; 3] {
    let (user, added) =
        (json!({"role": "user", "content": "Hi"}), json!({"type": "additional_tools", "tools": [tool]}));
    let search = json!({"type": "tool_search_call", "call_id": "c", "arguments": {}});
    let found = json!({"type": "tool_search_output", "call_id": "c", "tools": [tool]});
    [json!([added, user]), json!([user, added]), json!([user, search, found])].map(|input| json!({"input": input}))
}

#[test]
fn a_grammar_in_the_history_holds_where_it_can_and_is_never_refused() {
    let home = Home::new();
    let node = serve(&home, "<tool_call>\n{\"name\": \"pick\", \"arguments\": {\"input\": \"five\"}}\n</tool_call>");
    for (grammar, is_held) in
        [("start: \"77\"", true), ("start: \"(\" start? \")\"", false), (r"start: /(a)\1/", false)]
    {
        for changes in histories_with(&lark_tool(grammar)) {
            let response = post(&node, RESPONSES, request(RESPONSES, changes));
            assert_eq!(response.status, 200, "{}", response.body);
            assert_eq!(response.body.contains("five"), !is_held, "{}", response.body);
        }
    }
}

#[test]
fn the_prompt_has_a_lark_grammar_as_it_was_written_and_not_its_pattern() {
    let home = Home::new();
    let node = serve(&home, "Hello there.");
    let tokens = |short: &str, long: &str| {
        let tool = lark_tool(&format!("start: {}\n{short}: \"x\"\n{long}: {}", "a ".repeat(10), "INT ".repeat(10)));
        let requests = histories_with(&tool).into_iter().chain([json!({"tools": [tool]})]);
        let answers = requests.map(|changes| post(&node, RESPONSES, request(RESPONSES, changes)).json());
        answers.map(|answer| answer["usage"]["input_tokens"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(tokens("a", "b"), tokens("b", "a"));
}

#[test]
fn max_tokens_leaves_no_fragment_of_a_marker() {
    let home = Home::new();
    let node = serve(&home, "<think>Let me see</think>Sure.<tool_call>{\"name\":\"f\",\"arguments\":{}}</tool_call>");
    for (tokens, stream) in (1..16).flat_map(|tokens| [(tokens, false), (tokens, true)]) {
        let changes = json!({"tools": [tool("f", false, json!({}))], "max_tokens": tokens, "stream": stream});
        let response = post(&node, CHAT, request(CHAT, changes));
        assert!(response.status == 200 && !response.body.contains('<'), "{}", response.body);
    }
}
