//! Speculative decoding through whole nodes. Whether it pays depends on timing, so the engine's tests force it.

use crate::support::*;
use serde_json::json;

#[test]
fn a_draft_from_another_node_runs_beside_rank_0_and_changes_no_answer() {
    let (home, other) = (Home::new(), Home::new());
    let a = home.serve("a", &["--models-dir", &tiny(""), "--memory=8G"]);
    stdout(other.run(&["key", "--set", stdout(home.run(&["key"])).trim()]));
    let b = other.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    b.await_members(2);
    let flags = ["--on=b", "--kv-type=f32", "--context=1024"];
    let taken = || {
        let node = &b.status()["nodes"][1];
        node["memory_bytes"].as_u64().unwrap() - node["free_bytes"].as_u64().unwrap()
    };
    b.load("granite", &flags);
    let (expected, without) = (b.chat("granite", json!({"max_tokens": 40})).text(), taken());
    stdout(b.cli(&["unload", "granite"]));

    assert_eq!(b.load("granite", &[&flags[..], &["--draft", " llama-9x3"]].concat())["draft"], "llama-9x3");
    assert!(taken() > without);
    assert_eq!(a.chat("granite", json!({"max_tokens": 40, "speculate": null})).text(), expected);
    // An untimed draft always gets one try.
    a.await_instance("it has drafted", |instance| instance["guessed_tokens"].as_u64() > Some(0));
    assert_has(&stdout(a.cli(&["status"])), &["draft tokens were accepted"]);

    assert_has(&failure(a.cli(&["load", "llama-8x2", "--draft=absent"])), &["its draft cannot be used", "absent"]);
    let by_path = json!({"model": "llama-8x2", "draft": tiny("llama-9x3")}).to_string();
    for route in ["POST /v1/cluster/load", "POST /v1/cluster/plan"] {
        assert_has(&a.http(route, &[], &by_path).error(403), &["a path can be used only"]);
    }
    assert!(!items(&a.plan("granite", &["--draft", &tiny("llama-9x3")])["plans"]).is_empty());
}
