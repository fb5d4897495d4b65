use crate::fixtures::*;
use pyrosome_probe::Diagnosis;
use serde_json::{Value, json};

fn linux(name: &'static str) -> (&'static str, Files) {
    (name, [("rdma-link.txt", "link rxe0/1 state ACTIVE physical_state LINK_UP netdev eth0\n".into())].into())
}

fn link(pair: &str, kind: &str, no_rdma: Option<&str>) -> Value {
    let (from, to) = pair.split_at(1);
    json!({"from": from, "to": to, "kind": kind, "address": "10.0.0.1:1", "no_rdma": no_rdma})
}

fn with_status<const N: usize>(mut hosts: [(&str, Files); N], status: Value) -> Diagnosis {
    hosts[0].1.insert("cluster.json", status.to_string());
    judge_files(hosts)
}

#[test]
fn active_devices_without_an_rdma_link_are_a_link_that_passes_nothing() {
    let with = |links: &[Value]| with_status(["a", "b", "c"].map(linux), json!({"links": links}));
    let (dead, proven) = (link("ba", "tcp", Some("no answer")), |pair| link(pair, "rdma", None));
    let diagnosis = with(&[dead.clone(), link("ab", "tcp", Some("no answer"))]);
    assert_eq!(faults(&diagnosis), ["error rdma-link-dead a"]);
    assert_eq!(diagnosis.findings[0].evidence, "no answer");
    assert_eq!(faults(&with(&[dead.clone(), proven("ac"), proven("bc")])), ["warning rdma-link-dead a"]);
    assert_eq!(
        faults(&with(&[link("ab", "tcp", Some("no queue pair is left; restart b"))])),
        ["error rdma-exhausted b"]
    );

    let mut on_loopback = dead.clone();
    on_loopback["address"] = "127.0.0.1:1".into();
    for innocent in [&[on_loopback][..], &[link("ab", "tcp", None)], &[dead.clone(), proven("ab")]] {
        assert!(faults(&with(innocent)).is_empty(), "{innocent:?}");
    }
    assert_eq!(with_code(&with(&[proven("ab"), proven("ba")]), "rdma-link").len(), 1);
    let without_device = ("b", [("rdma-link.txt", String::new())].into());
    assert!(faults(&with_status([linux("a"), without_device], json!({"links": [dead]}))).is_empty());
}

#[test]
fn macs_without_a_cable_between_them_lack_the_cable_and_nothing_else() {
    let mut macs = studios::<3>();
    cable(&mut macs, [(0, 2), (1, 2)]);
    cable(&mut macs, [(1, 3), (2, 2)]);
    let links = [link("ab", "rdma", None), link("bc", "tcp", Some("silence")), link("ac", "tcp", Some("no path"))];
    let diagnosis = with_status(macs.each_ref().map(|mac| (mac.name.as_str(), mac.render())), json!({"links": links}));
    assert_eq!(faults(&diagnosis), ["error rdma-link-dead b", "warning cable-missing a"]);
}

#[test]
fn problems_that_loopback_cannot_stage_have_their_codes() {
    let problem = |address, error| json!({"node": "a", "address": address, "error": error});
    let problems = [
        problem("b", "the link is one-way (10.0.0.2:1: No route to host (os error 65)); check its firewall"),
        problem("c", "it is reached only through other nodes (10.0.0.3:1: no answer for 3 s)"),
        problem("its disk", "No space left on device (os error 28)"),
    ];
    let diagnosis = with_status([linux("a")], json!({"problems": problems, "silent": {"d": "no answer"}}));
    let expected =
        ["error local-network-denied a", "error port-blocked a", "warning node-silent d", "warning node-problem a"];
    assert_eq!(faults(&diagnosis), expected);
}

#[test]
fn what_one_node_of_a_machine_lacks_is_said_of_that_node_and_the_rest_once() {
    let mut hosts = ["a", "b"].map(linux);
    for ((_, files), memlock) in hosts.iter_mut().zip([None, Some(65536)]) {
        files.insert("pyrosome.json", json!({"machine": "one", "host_name": "box"}).to_string());
        files.insert("linux.json", json!({"memlock_bytes": memlock, "sleep_cause": "it has a battery"}).to_string());
    }
    let diagnosis = judge_files(hosts);
    assert_eq!(faults(&diagnosis), ["error memlock-low b", "warning may-sleep box"]);
    assert_eq!(diagnosis.hosts.iter().map(|host| host.row().remove(0)).collect::<Vec<_>>(), ["box (a and b)"]);
    assert!(diagnosis.fix_script().contains("memlock unlimited"));
}

#[test]
fn a_device_that_the_library_does_not_list_or_open_is_named() {
    let with = |devices: Value| {
        let (name, mut files) = linux("a");
        files.insert("verbs.json", json!({"devices": devices}).to_string());
        faults(&judge_files([(name, files)]))
    };
    assert_eq!(with(json!([])), ["error rdma-provider-missing a"]);
    assert_eq!(with(json!([{"name": "rxe0", "open_errno": 2}])), ["error rdma-device-denied a"]);
    assert_eq!(with(json!([{"name": "rxe0", "open_errno": 5}])), ["error rdma-device-failed a"]);
}
