//! What is typed into flags, variables and `config.toml` is obeyed, or answered with the cause.

use crate::support::*;
use std::fs;

const SERVE: [&str; 4] = ["serve", "--no-discovery", "--listen=127.0.0.1:0", "--port=0"];

fn configure(home: &Home, text: &str) {
    fs::write(home.0.path().join("config.toml"), text).unwrap();
}

fn offered_bytes(node: &Node) -> u64 {
    node.status()["nodes"][0]["memory_bytes"].as_u64().unwrap()
}

#[test]
fn a_size_that_lacks_its_unit_is_refused_and_a_count_of_bytes_is_not() {
    let home = Home::new();
    // A node that took the size would stop at the device, and not hang the test.
    let serve = |flags: &[&str]| home.run(&[&SERVE[..], &["--device=absent"], flags].concat());
    assert_has(&String::from_utf8(serve(&["--gpu-memory=24576"]).stderr).unwrap(), &["--gpu-memory", "add its unit"]);
    configure(&home, "memory = 8");
    assert_has(&failure(serve(&[])), &["config.toml", "--memory", "add its unit"]);
    configure(&home, "memory = 1_073_741_824");
    assert_eq!(offered_bytes(&home.serve("a", &["--no-worker"])), 1 << 30);
}

#[test]
fn memory_that_the_host_lacks_is_not_offered() {
    let home = Home::new();
    configure(&home, "memory = '400T'");
    let node = home.serve("a", &["--no-worker"]);
    assert!((1..40 << 40).contains(&offered_bytes(&node)));
    assert_has(&node.log(), &["--memory is 400.0 TiB, but this host has only"]);
}

#[test]
fn a_key_that_looks_like_a_number_stays_as_it_was_written() {
    let home = Home::new();
    configure(&home, "api-key = 1234.50");
    let node = home.serve("a", &["--no-worker"]);
    let status = |key| node.http("GET /v1/models", &[&format!("Authorization: Bearer {key}")], "").status;
    assert_eq!([status("1234.50"), status("1234.5")], [200, 401]);
}

#[test]
fn an_allowed_host_is_known_however_it_was_written() {
    let home = Home::new();
    configure(&home, "allow-host = ['a.test:52415', 'http://b.test/', ' C.test. ', 'd.test, e.test', '*.test']");
    let node = home.serve("a", &["--no-worker"]);
    let status = |name| node.http("GET /v1/models", &[&format!("Host: {name}.test")], "").status;
    assert_eq!(["a", "b", "c", "d", "e", "f"].map(status), [200, 200, 200, 200, 200, 403]);
    assert_has(&node.log(), &["--allow-host \"*.test\" matches no client"]);
}

#[test]
fn flags_that_cannot_count_are_refused_by_name() {
    let home = Home::new();
    for flag in ["--repeats=9", "--depth=9", "--prompt-tokens=9", "--max-tokens=9", "--context=9", "--split=tensor"] {
        let output = home.run(&["bench", "comm", "--url=127.0.0.1:1", flag]);
        assert_has(&failure(output), &[flag.split_once('=').unwrap().0, "is for a model"]);
    }
    let output = home.run(&["bench", "granite", "--url=127.0.0.1:1", "--draft=llama"]);
    assert_has(&failure(output), &["--draft", "never speculates"]);
}

#[test]
fn a_count_with_a_thousands_point_is_not_read_as_a_small_one() {
    let output = Home::new().run(&["run", "granite", "hello", "--url=127.0.0.1:1", "--max-tokens=4.000"]);
    assert_has(&String::from_utf8(output.stderr).unwrap(), &["--max-tokens", "such as 4096 or 32k"]);
}

#[test]
fn a_tilde_that_no_shell_has_expanded_is_the_home_folder_unless_it_is_a_folder_itself() {
    let home = Home::new();
    let [user, work] = ["user", "work"].map(|name| home.0.path().join(name));
    [&user, &work].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let run = |arguments: &[&str]| {
        let mut command = home.command(arguments);
        command.env("HOME", &user).env("PYROSOME_OTHER_APPS", "0").env("PYROSOME_HOME", "~/state").current_dir(&work);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let key = run(&["key"]);
    assert!(user.join("state/cluster.key").exists() && !work.join("~").exists());
    std::os::unix::fs::symlink(tiny(""), user.join("models")).unwrap();
    run(&["plan", "llama-9x3", "--models-dir=~/models", "--offline"]);

    fs::create_dir(work.join("~")).unwrap();
    fs::rename(user.join("state"), work.join("~/state")).unwrap();
    assert_eq!(run(&["key"]), key);
}

#[test]
fn a_download_timeout_that_is_no_number_of_seconds_is_named() {
    let home = Home::new();
    let output = home.command(&["pull", "org/repo"]).env("HF_HUB_DOWNLOAD_TIMEOUT", "5m").output().unwrap();
    assert_has(&failure(output), &["HF_HUB_DOWNLOAD_TIMEOUT", "5m", "seconds"]);
}
