//! Discovery, cables and firewalls, between hosts that are network namespaces.

use crate::namespaces::hosts;
use crate::support::*;
use serde_json::{Value, json};
use std::time::Instant;

const MODEL: &str = "llama-9x3";

fn await_cluster(nodes: &[Node], since: Instant) {
    nodes.iter().for_each(|node| node.await_members(nodes.len()));
    println!("one cluster after {:.2?}", since.elapsed());
}

/// The measured links that `from` has, as pairs of node and interface, once there are `count`.
fn await_links(node: &Node, from: &str, count: usize) -> Vec<Value> {
    eventually("the links are measured", || {
        let is_wanted = |link: &&Value| link["from"] == from && link["bytes_per_s"].is_number();
        let links: Vec<_> = items(&node.status()["links"]).iter().filter(is_wanted).cloned().collect();
        (links.len() == count).then_some(links)
    })
}

fn routes(links: &[Value]) -> Value {
    links.iter().map(|link| json!([link["to"], link["interface"], link["preferred"]])).collect()
}

/// Splits the model over all nodes, and checks that it answers as one does.
fn assert_splits(nodes: &[Node]) -> String {
    nodes[0].load(MODEL, &["--nodes=1", "--kv-type=f32"]);
    let alone = nodes[0].chat(MODEL, json!({})).text();
    stdout(nodes[0].cli(&["unload", MODEL]));
    let instance = nodes[0].load(MODEL, &["--split=tensor", "--kv-type=f32"]);
    assert_eq!(of_ranks(&instance, "transports"), vec![json!(["tcp"]); nodes.len()]);
    nodes.iter().for_each(|node| assert_eq!(node.chat(MODEL, json!({})).text(), alone));
    alone
}

#[test]
fn nodes_with_one_key_find_each_other_on_a_lan_and_a_stranger_is_named() {
    let Some([switch, a, b, c, d]) = hosts() else { return };
    switch.switch(&[&a, &b, &c, &d]);
    let (home, other, start) = (Home::new(), Home::new(), Instant::now());
    let nodes = home.serve_on(&[&a, &b, &c], &tiny(""));
    await_cluster(&nodes, start);
    assert_splits(&nodes);
    assert_eq!(nodes[0].status()["problems"], json!([]));

    let stranger = other.serve_in(d, "stranger", &[]);
    assert_eq!(nodes[0].await_problem("different cluster key")["address"], "stranger at 10.0.0.4:52416");
    stranger.await_problem("pyrosome key --set");
    assert_eq!(items(&nodes[0].status()["nodes"]).len(), 3);
}

#[test]
fn they_find_each_other_over_link_local_addresses_on_separate_cables() {
    let Some([a, b, c]) = hosts() else { return };
    a.cable(&b, "ab", ["169.254.1.1/16", "169.254.77.2/16"]);
    a.cable(&c, "ac", ["169.254.200.1/16", "169.254.3.3/16"]);
    b.cable(&c, "bc", ["169.254.9.2/16", "169.254.140.3/16"]);
    let (home, start) = (Home::new(), Instant::now());
    let nodes = home.serve_on(&[&a, &b, &c], &tiny(""));
    await_cluster(&nodes, start);
    assert_splits(&nodes);
    assert_eq!(routes(&await_links(&nodes[0], "c", 2)), json!([["a", "ac", true], ["b", "bc", true]]));
}

#[test]
fn a_cable_that_is_plugged_in_later_joins_running_nodes() {
    let Some([a, b]) = hosts() else { return };
    let home = Home::new();
    let nodes = home.serve_on(&[&a, &b], &tiny(""));
    // Their first announcements are over by then.
    std::thread::sleep(std::time::Duration::from_secs(2));
    a.cable(&b, "ab", ["169.254.1.1/16", "169.254.77.2/16"]);
    await_cluster(&nodes, Instant::now());
    assert_splits(&nodes);
}

#[test]
fn the_best_cable_is_used_and_a_pulled_one_gives_way_to_the_next() {
    let Some([a, b]) = hosts() else { return };
    a.cable(&b, "slow", ["169.254.1.1/16", "169.254.1.2/16"]);
    a.cable(&b, "fast", ["169.254.2.1/16", "169.254.2.2/16"]);
    [&a, &b].iter().for_each(|host| host.shell("tc qdisc add dev slow root tbf rate 16mbit burst 4kb latency 200ms"));
    let home = Home::new();
    let nodes = home.serve_on(&[&a, &b], &tiny(""));
    for (from, to) in [("a", "b"), ("b", "a")] {
        let links = await_links(&nodes[0], from, 2);
        assert_eq!(routes(&links), json!([[to, "fast", true], [to, "slow", false]]));
        assert!(links[1]["bytes_per_s"].as_f64().unwrap() < 2.2e6, "{links:?}");
    }
    let expected = assert_splits(&nodes);
    let rank_connections = |interface: &str| {
        let sockets = b.enter(|| std::process::Command::new("ss").arg("-tn").output().unwrap());
        stdout(sockets)
            .lines()
            .filter(|line| line.contains(&format!("%{interface}:")) && !line.contains(":52416"))
            .count()
    };
    assert!(rank_connections("fast") > 0);

    let held = of_ranks(&nodes[0].status()["instances"][0], "pid");
    signal("STOP", &held[1]);
    let pending = nodes[1].begin_chat(MODEL, json!({}));
    a.shell("ip link set fast down");
    assert_eq!(Response::read(pending).text(), expected);
    let instance =
        nodes[0].await_instance("it runs on both", |one| one["state"] == "ready" && one["degraded"] == false);
    assert!(items(&instance["ranks"]).len() == 2 && rank_connections("slow") > 0);
    assert_eq!(routes(&await_links(&nodes[0], "a", 1)), json!([["b", "slow", true]]));

    a.shell("ip link set fast up");
    assert_eq!(await_links(&nodes[0], "a", 2)[0]["interface"], "fast");
}

#[test]
fn a_node_that_reaches_only_one_other_is_a_member_and_serves_through_it() {
    let Some([a, b, c]) = hosts() else { return };
    a.cable(&b, "ab", ["10.0.1.1/24", "10.0.1.2/24"]);
    b.cable(&c, "bc", ["10.0.2.2/24", "10.0.2.3/24"]);
    let home = Home::new();
    let nodes = home.serve_on(&[&a, &b, &c], &tiny(""));
    await_cluster(&nodes, Instant::now());
    assert_eq!(nodes[0].await_problem("only through other nodes")["address"], "c");
    assert_has(&failure(nodes[0].cli(&["load", MODEL, "--on=a,c"])), &["link between a and c"]);
    nodes[0].load(MODEL, &["--on=c,b"]);
    assert_eq!(nodes[0].chat(MODEL, json!({})).text(), nodes[2].chat(MODEL, json!({})).text());
    assert_has(&stdout(nodes[0].cli(&["logs", "--node=c"])), &["node c offers", "llama-9x3 is ready"]);
}

#[test]
fn a_one_way_link_is_shown_and_avoided_and_so_is_a_firewall_that_stops_ranks() {
    let Some([a, b]) = hosts() else { return };
    a.cable(&b, "ab", ["10.0.1.1/24", "10.0.1.2/24"]);
    let opening = "iifname != lo tcp flags == syn";
    a.drop_packets(opening, "tcp dport 1");
    let home = Home::new();
    let nodes = home.serve_on(&[&a, &b], &tiny(""));
    await_cluster(&nodes, Instant::now());
    assert_eq!(nodes[0].await_problem("the link is one-way")["node"], "b");
    assert_eq!(await_links(&nodes[1], "a", 1)[0]["one_way"], true);
    assert_has(&failure(nodes[0].cli(&["load", MODEL, "--nodes=2"])), &["link between a and b"]);
    nodes[1].load(MODEL, &["--on=a"]);
    assert_eq!(nodes[1].chat(MODEL, json!({})).status, 200);

    a.let_all_pass();
    a.drop_packets(&format!("{opening} tcp dport != 52416"), "tcp dport 1");
    assert_has(nodes[0].await_problem("its ranks cannot be reached")["error"].as_str().unwrap(), &["firewall"]);
}

#[test]
fn a_second_node_behind_a_slow_link_is_left_out() {
    let (Some([a, b]), Some(models)) = (hosts(), real_models()) else { return };
    let _link = a.slow_link(&b, 5);
    let home = Home::new();
    let near = home.serve_in(a, "a", &["--no-discovery", "--models-dir", &models]);
    let _far = home.serve_in(b, "b", &["--no-discovery", "--models-dir", &models, "--peer=10.1.0.1"]);
    near.await_members(2);
    let instance = near.load("SmolLM2-135M-Instruct:Q8_0", &[]);
    assert_eq!(instance["shape"], "single node");
    let status = near.status();
    assert!(items(&status["links"]).len() == 2 && status["links"][0]["latency_us"].as_f64() > Some(5000.0));
}
