//! Who is admitted, on loopback.

use crate::support::*;
use serde_json::{Value, json};
use std::io::Write;
use std::net::{TcpListener, TcpStream};

#[test]
fn a_peer_that_does_not_answer_is_named_with_the_reason_and_joined_once_it_does() {
    let home = Home::new();
    let gate = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = gate.local_addr().unwrap().to_string();
    let node = home.serve("a", &["--peer=127.0.0.1:1", "--peer", &address]);
    assert_eq!(node.await_problem("refused")["address"], "127.0.0.1:1");
    assert_eq!(node.await_problem("no answer for 5 s")["address"], address);

    // From here on it is a proxy to a second node.
    let other = home.serve("b", &[]);
    let target = other.listen.clone();
    std::thread::spawn(move || {
        for near in gate.incoming().take(8).map(Result::unwrap) {
            let Ok(far) = TcpStream::connect(&target) else { return };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    [&node, &other].iter().for_each(|side| side.await_members(2));
    eventually("one problem is left", || (items(&node.status()["problems"]).len() == 1).then_some(()));
    assert_eq!(node.log().matches("127.0.0.1:1:").count(), 1, "{}", node.log());
}

#[test]
fn a_copied_state_folder_is_shown_as_a_duplicate_id_with_the_fix() {
    let (home, copy) = (Home::new(), Home::new());
    let nodes = home.cluster(2);
    std::fs::create_dir_all(copy.0.path().join("nodes/0")).unwrap();
    for file in ["cluster.key", "nodes/0/state.json"] {
        std::fs::copy(home.0.path().join(file), copy.0.path().join(file)).unwrap();
    }
    for original in &nodes {
        let clone = copy.serve("clone", &["--peer", &original.listen]);
        for side in [&clone, original] {
            assert_has(side.await_problem("have the same id")["error"].as_str().unwrap(), &["clone", "delete `nodes`"]);
        }
        let names: Vec<_> = items(&original.status()["nodes"]).iter().map(|node| node["name"].clone()).collect();
        assert_eq!(names, ["a", "b"]);
    }
    std::fs::remove_dir_all(copy.0.path().join("nodes")).unwrap();
    copy.serve("clone", &["--peer", &nodes[0].listen]).await_members(3);
}

#[test]
fn another_protocol_version_is_shown_with_the_fix() {
    let home = Home::new();
    let node = home.serve("a", &[]);
    let key: pyrosome_comm::ClusterKey = stdout(home.run(&["key"])).parse().unwrap();
    let session = rustls::ClientConnection::new(key.tls_client().unwrap(), pyrosome_comm::tls_server_name()).unwrap();
    let mut stream = rustls::StreamOwned::new(session, TcpStream::connect(&node.listen).unwrap());
    stream.write_all(&pyrosome_engine::runner::encode(&99u32).unwrap()).unwrap();
    assert_has(node.await_problem("it speaks protocol 99")["error"].as_str().unwrap(), &["run the same version"]);
}

#[test]
fn ten_restarts_of_both_nodes_give_the_same_ids_links_and_placement() {
    let home = Home::new();
    let pick = |list: &Value, fields: &[&str]| -> Value {
        items(list).iter().map(|item| fields.iter().map(|field| item[field].clone()).collect::<Value>()).collect()
    };
    let look = || {
        let nodes = home.cluster(2);
        let best = nodes[1].plan("granite", &["--split=tensor"])["plans"][0].clone();
        let status = nodes[0].status();
        json!([pick(&status["nodes"], &["id", "name"]), pick(&status["links"], &["from", "to", "kind"]), best["nodes"]])
    };
    let first = look();
    assert_eq!([0, 1, 2].map(|index| items(&first[index]).len()), [2, 4, 2]);
    (0..10).for_each(|_| assert_eq!(look(), first));
}

#[test]
fn logs_show_any_node_and_only_changes() {
    let home = Home::new();
    let nodes = home.cluster(2);
    nodes[0].load("granite", &["--on=b"]);
    let before = stdout(nodes[0].cli(&["logs", "--node=b"]));
    assert_has(&before, &["node b offers 8.0 GiB", "node a is up", "loading granite on b", "granite is ready"]);
    (0..20).for_each(|_| drop(nodes[1].status()));
    nodes[0].chat("granite", json!({})).text();
    assert_eq!(stdout(nodes[1].cli(&["logs"])), before);
    let lines: Value = serde_json::from_str(&stdout(nodes[1].cli(&["logs", "--json"]))).unwrap();
    assert_eq!(items(&lines["lines"]).len(), before.lines().count());
    assert_has(&failure(nodes[0].cli(&["logs", "--node=c&d"])), &["no node is named \"c&d\""]);
}
