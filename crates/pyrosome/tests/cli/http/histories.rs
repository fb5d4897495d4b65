//! An agent resends all its history, and its user cannot edit it. So nothing in a history may be fatal.

use super::puppet::{Puppet, plain_template};
use super::*;
use std::process::Command;

const FOUND: &str = "Found it.";
const NOTED: &str = "Blind spot.";
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk";

/// The model's answer tells whether any message has a needle, a replacement character or a note of something omitted.
fn serve(home: &Home) -> Node<'_> {
    let folder = home.0.path().join("puppets");
    let template = plain_template() + "{% set messages = [{'content': messages | tojson}] %}";
    let cues = &[("omitted", NOTED), ("needle", FOUND), ("cut \u{fffd} 🦑", "Mended.")];
    Puppet { template, script: "Nothing here.", cues, specials: &[] }.write(&folder.join("puppet"));
    home.serve("a", &["--models-dir", folder.to_str().unwrap(), "--default-model=puppet"])
}

fn request(history: Value) -> Value {
    json!({"messages": history, "input": history, "max_tokens": 8, "stream": false})
}

fn said(response: Response) -> String {
    let places = ["/choices/0/message/content", "/output/0/content/0/text", "/content/0/text", "/message/content"];
    let answer = response.json();
    places.iter().find_map(|place| answer.pointer(place)?.as_str()).unwrap().to_owned()
}

fn answer(node: &Node, path: &str, history: Value) -> String {
    said(post(node, path, request(history)))
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

/// In this dialect: a user's image, a call, and its result with an image.
fn images(path: &str) -> [Value; 3] {
    let url = format!("data:image/png;base64,{PNG}");
    let call = json!({"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "view", "arguments": {}}}]});
    match path {
        CHAT => {
            let image = json!([{"type": "image_url", "image_url": {"url": url}}]);
            [user(image.clone()), call, json!({"role": "tool", "tool_call_id": "c", "content": image})]
        }
        RESPONSES => {
            let image = json!([{"type": "input_image", "image_url": url}]);
            let call = json!({"type": "function_call", "call_id": "c", "name": "view", "arguments": "{}"});
            [user(image.clone()), call, json!({"type": "function_call_output", "call_id": "c", "output": image})]
        }
        MESSAGES => {
            let image =
                json!([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}]);
            let call = assistant(json!([{"type": "tool_use", "id": "c", "name": "view", "input": {}}]));
            [user(image.clone()), call, user(json!([{"type": "tool_result", "tool_use_id": "c", "content": image}]))]
        }
        _ => [json!({"role": "user", "images": [PNG]}), call, json!({"role": "tool", "images": [PNG]})],
    }
}

#[test]
fn an_image_becomes_a_note_unless_the_user_has_just_sent_it() {
    let home = Home::new();
    let node = serve(&home);
    for path in DIALECTS {
        let ([image, call, result], hi) = (images(path), user("hi"));
        let text_result = json!({"role": "tool", "content": "The image follows."});
        for history in [
            json!([hi, call, result]),
            json!([hi, call, result, assistant("Done."), hi]),
            json!([image, assistant("Done."), hi]),
            // The user goes on after a refusal.
            json!([image, hi]),
            // Where results take no images, agents send them in the user's name.
            json!([hi, call, text_result, image]),
        ] {
            assert_eq!(answer(&node, path, history.clone()), NOTED, "{path} {history}");
        }
        let reminder = json!({"role": "system", "content": "Be brief."});
        for history in [json!([image]), json!([hi, call, result, assistant("Done."), image, reminder])] {
            let response = post(&node, path, request(history));
            assert!(response.status == 400 && response.body.contains("image"), "{path}: {}", response.body);
        }
    }
    let begun = json!([images(MESSAGES)[0], assistant("It shows")]);
    assert_has(&post(&node, MESSAGES, request(begun)).error(400), &["Could not process image: messages[0].content[0]"]);
    // On these words Claude Code takes the part out of its history.
    let pdf = user(json!([{"type": "document", "source": {"type": "base64", "data": PNG}}]));
    assert_has(&post(&node, MESSAGES, request(json!([pdf]))).error(400), &["Could not process PDF"]);
}

#[test]
fn items_of_codex_and_of_unknown_types_reach_the_prompt_without_their_blobs() {
    let home = Home::new();
    let node = serve(&home);
    // More than the context holds.
    let blob = "gAAAAB_-".repeat(2000);
    let from_agent = |part| json!({"type": "agent_message", "author": "/a", "recipient": "/a/b", "content": [part]});
    let future = json!({"type": "hologram", "caption": "needle", "frames": [{"pixels": blob}]});
    for (item, expected) in [
        (from_agent(json!({"type": "input_text", "text": "needle"})), FOUND),
        (from_agent(json!({"type": "encrypted_content", "encrypted_content": "Find the needle."})), FOUND),
        (from_agent(json!({"type": "encrypted_content", "encrypted_content": blob})), NOTED),
        (json!({"type": "web_search_call", "action": {"type": "search", "query": "needle"}}), FOUND),
        (json!({"type": "local_shell_call", "call_id": "c", "action": {"command": ["needle"]}}), FOUND),
        (json!({"type": "image_generation_call", "revised_prompt": "needle", "result": blob}), FOUND),
        (json!({"type": "compaction", "encrypted_content": blob}), NOTED),
        (json!({"type": "function_call", "name": "f", "arguments": "{\"needle"}), FOUND),
        (json!({"type": "function_call", "name": "f".repeat(300), "arguments": {"a": "needle"}}), FOUND),
        (json!({"type": "function_call_output", "call_id": "lost", "output": {"a": "needle"}}), FOUND),
        (future.clone(), FOUND),
    ] {
        for history in [json!([user("hi"), item]), json!([item, user("hi")])] {
            assert_eq!(answer(&node, RESPONSES, history), expected, "{:.200}", item.to_string());
        }
    }
    for path in DIALECTS {
        assert_eq!(answer(&node, path, json!([user("hi"), assistant(json!([future])), user("hi")])), FOUND, "{path}");
        let empty = json!([user(""), assistant(json!([])), {"role": "tool"}, assistant(Value::Null), user("needle")]);
        assert_eq!(answer(&node, path, empty), FOUND, "{path}");
    }
    // As after a restart of the node.
    let forgotten = json!({"type": "item_reference", "id": "msg_gone_0"});
    assert_eq!(answer(&node, RESPONSES, json!([user("hi"), forgotten, user("hi")])), NOTED);
    assert_has(&post(&node, RESPONSES, request(json!([forgotten]))).error(404), &["msg_gone_0"]);
}

#[test]
fn all_that_the_official_clients_types_allow_may_stand_in_a_history() {
    let Some(peers) = peers() else { return };
    let home = Home::new();
    let node = serve(&home);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/http/clients/histories.py");
    stdout(
        Command::new(peers.join("env/bin/python")).env_clear().args(["-B", script, &node.api, FOUND]).output().unwrap(),
    );
}

#[test]
fn half_a_surrogate_pair_is_a_replacement_character() {
    let home = Home::new();
    let node = serve(&home);
    for path in DIALECTS {
        for half in [r"\ud83d", r"\uDE00"] {
            let body = request(json!([user("TEXT")])).to_string().replace("TEXT", &format!(r"cut {half} \ud83e\udd91"));
            assert_eq!(said(node.http(&format!("POST {path}"), &[], &body)), "Mended.", "{path}");
        }
    }
    let send = |body: &str| node.http("POST /apply-template", &[], body);
    let body =
        request(json!([user("TEXT")])).to_string().replace("TEXT", r"\ud83d\ud83e\udd91\udd91 \\ud83d \\\ud83d\n");
    assert_has(send(&body).json()["prompt"].as_str().unwrap(), &["\u{fffd}🦑\u{fffd} \\ud83d \\\u{fffd}\n"]);
    assert_has(&send(r#"{"a": "\ud8\"#).error(400), &["not a valid request"]);
}

#[test]
fn each_agent_hears_of_an_overflow_in_the_form_that_it_acts_on() {
    let home = Home::new();
    let node = serve(&home);
    let mut body = request(json!([user("z".repeat(9000))]));
    assert_has(&post(&node, RESPONSES, body.clone()).body, &["invalid_request_error", "context_length_exceeded"]);
    let tokens = &post(&node, "/v1/messages/count_tokens", body.clone()).json()["input_tokens"];
    body["stream"] = true.into();
    let response = post(&node, RESPONSES, body.clone());
    assert_eq!(response.status, 200, "{}", response.body);
    let last = response.events().pop().unwrap();
    assert_eq!([&last["type"], &last["response"]["error"]["code"]], ["response.failed", "context_length_exceeded"]);
    let message = post(&node, MESSAGES, body).error(400);
    assert_has(&message, &[&format!("prompt is too long: {tokens} tokens > 8192 maximum")]);
}

#[test]
fn a_history_past_the_limits_is_refused_before_it_is_read() {
    let home = Home::new();
    let node = serve(&home);
    for (count, expected) in [(32_769, "at most 32768"), (90_000, "1048576 values")] {
        let body = request(json!(vec![json!({}); count])).to_string();
        for path in DIALECTS {
            assert_has(&node.http(&format!("POST {path}"), &[], &body).body, &[expected]);
        }
    }
}

#[test]
fn anthropics_directives_in_a_history_are_followed() {
    let home = Home::new();
    let node = serve(&home);
    let passing = json!({"role": "system", "content": "needle", "clear_at": "next_user_message"});
    let summary = |text: Value| assistant(json!([{"type": "compaction", "content": text}]));
    for (history, is_shown) in [
        (json!([user("hi"), passing]), true),
        (json!([user("hi"), passing, assistant("Yes?"), user("hi")]), false),
        (json!([user("hi"), summary("needle".into()), user("hi")]), true),
        (json!([user("needle"), summary("A greeting.".into()), user("hi")]), false),
        (json!([user("needle"), summary(Value::Null), user("hi")]), true),
    ] {
        assert_eq!(answer(&node, MESSAGES, history.clone()) == FOUND, is_shown, "{history}");
    }
}

#[test]
fn images_may_pile_up_past_the_limit_on_text() {
    let home = Home::new();
    let node = serve(&home);
    for path in DIALECTS {
        let mut history = images(path).to_vec();
        history.extend([assistant("Seen."), user("Go on.")]);
        let field = if path == RESPONSES { "input" } else { "messages" };
        let small = json!({field: history, "max_tokens": 8, "stream": false, "cache_prompt": false}).to_string();
        let large = small.replace(PNG, &PNG.repeat((9 << 20) / PNG.len()));
        let [small, large] = [small, large].map(|body| node.http(&format!("POST {path}"), &[], &body));
        let places = ["/usage/prompt_tokens", "/usage/input_tokens", "/prompt_eval_count"];
        let counted = |answer: Value| places.iter().find_map(|place| answer.pointer(place)?.as_u64()).unwrap();
        assert_eq!(counted(large.json()), counted(small.json()), "{path}");
        assert_eq!(said(large), NOTED, "{path}");
    }
    let text = json!({"messages": [user(PNG.repeat((17 << 20) / PNG.len()))]});
    assert_has(&post(&node, CHAT, text).error(413), &["16 MiB"]);
}
