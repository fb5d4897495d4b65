use crate::support::*;
use serde_json::json;

#[test]
fn a_web_page_cannot_drive_a_node() {
    let home = Home::new();
    let node = home.serve("a", &["--models-dir", &tiny(""), "--allow-host=box.lan"]);
    let own = format!("Host: {}", node.api);
    for (headers, expected) in [
        (&["Host: rebound.example:52415"][..], "does not answer to the host"),
        (&["Host: localhost.rebound.example"], "does not answer to the host"),
        (&["Host: rebound.example", "Origin: http://rebound.example"], "does not answer to the host"),
        (&[&own, "Origin: https://page.example"], "may not use this node"),
        (&[&own, "Origin: http://127.0.0.1:1"], "may not use this node"),
        (&[&own, "Origin: null"], "may not use this node"),
    ] {
        for route in ["POST /v1/cluster/load", "GET /v1/cluster", "OPTIONS /v1/chat/completions"] {
            let response = node.http(route, headers, r#"{"model": "granite"}"#);
            assert!(response.error(403).contains(expected) && !response.head.contains("access-control"), "{headers:?}");
        }
    }
    assert_eq!(node.status()["instances"], json!([]));
    let same_origin = format!("Origin: http://{}", node.api);
    for headers in [&["Host: LocalHost:1"][..], &["Host: [::1]:1"], &["Host: Box.lan"], &[&own, &same_origin]] {
        assert_eq!(node.http("GET /health", headers, "").json()["status"], "ok");
    }
}

#[test]
fn only_a_command_line_with_the_cluster_key_can_load_a_path() {
    let (home, stranger) = (Home::new(), Home::new());
    let node = home.serve("a", &["--models-dir", home.0.path().to_str().unwrap()]);
    let path = tiny("granite");
    for name in [path.clone(), format!("../..{path}"), "..".to_owned()] {
        assert!(node.chat(&name, json!({})).error(404).contains("no node has the model"));
        let load = node.http("POST /v1/cluster/load", &["X-Pyrosome-Owner: 00"], &json!({"model": name}).to_string());
        let plan = node.http("POST /v1/cluster/plan", &[], &json!({"model": name}).to_string());
        assert!(plan.status == load.status && [400, 403].contains(&load.status), "{}", load.body);
    }
    stdout(stranger.run(&["key"]));
    assert!(failure(stranger.run(&["load", &path, "--url", &node.api])).contains("this node's cluster key"));
    assert_eq!(node.load(&path, &[])["state"], "ready");
    assert_eq!(node.chat(&path, json!({})).status, 200);
}

#[test]
fn an_api_key_is_required_once_it_is_set() {
    let home = Home::new();
    let node = home.serve("a", &["--api-key=secret", "--models-dir", &tiny("")]);
    node.http("POST /v1/cluster/load", &["X-Api-Key: secret"], r#"{"model": "granite"}"#).json();
    for headers in [&[][..], &["Authorization: Bearer secre"], &["Authorization: Basic secret"]] {
        assert!(node.http("GET /v1/cluster", headers, "").error(401).contains("API key"));
    }
    for header in ["Authorization: bearer secret", "X-Api-Key: secret"] {
        assert_eq!(node.http("GET /v1/cluster", &[header], "").status, 200);
    }
    assert_eq!(node.http("GET /health", &[], "").status, 200);
    for route in ["GET /state", "DELETE /instance/1", "POST /v1/cluster/unload", "GET /v1/cluster/logs"] {
        assert_eq!(node.http(route, &[], r#"{"model": "granite"}"#).status, 401);
    }
    assert_eq!(node.http("GET /v1/cluster", &["X-Api-Key: secret"], "").json()["instances"][0]["state"], "ready");
    assert!(failure(node.cli(&["status"])).contains("PYROSOME_API_KEY"));
    stdout(home.command(&["status", "--url", &node.api]).env("PYROSOME_API_KEY", "secret").output().unwrap());
    // The address is one that no machine has, so nothing would be exposed if the check were missing.
    let exposed = home.run(&["serve", "--no-discovery", "--listen=127.0.0.1:0", "--host=192.0.2.1"]);
    assert!(failure(exposed).contains("pass --api-key KEY, or --no-auth"));
}

#[test]
fn a_node_with_another_key_is_told_so_once_and_not_admitted() {
    let (home, other) = (Home::new(), Home::new());
    let node = home.serve("a", &[]);
    let stranger = other.serve("b", &["--peer", &node.listen]);
    for side in [&stranger, &node] {
        let problem =
            eventually("the refusal shows", || side.status()["problems"][0]["error"].as_str().map(str::to_owned));
        assert!(problem.contains("different cluster key") && problem.contains("pyrosome key --set"), "{problem}");
    }
    // It keeps trying, every second.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    for side in [&stranger, &node] {
        assert_eq!(side.log().matches("different cluster key").count(), 1, "{}", side.log());
        assert_eq!(side.status()["nodes"].as_array().unwrap().len(), 1);
    }
    assert!(stdout(stranger.cli(&["status"])).contains(&format!("b cannot use {}", node.listen)));
}

#[test]
fn a_peer_given_by_its_api_port_is_explained() {
    let home = Home::new();
    let node = home.serve("a", &[]);
    let confused = home.serve("b", &["--peer", &node.api]);
    eventually("the mistake shows", || {
        confused.log().contains("--peer takes the other node's --listen port").then_some(())
    });
}

#[test]
fn a_port_in_use_is_one_clear_message() {
    let home = Home::new();
    let node = home.serve("a", &[]);
    let api =
        home.run(&["serve", "--no-discovery", "--listen=127.0.0.1:0", "--port", node.api.rsplit(':').next().unwrap()]);
    let message = failure(api);
    assert!(message.contains(&node.api) && message.contains("in use") && message.contains("--port"), "{message}");
    let message = failure(home.run(&["serve", "--no-discovery", "--port=0", "--listen", &node.listen]));
    assert!(message.contains(&node.listen) && message.contains("in use") && message.contains("--listen"), "{message}");
}
