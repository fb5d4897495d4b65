//! Four nodes under steady requests, while a seeded series of faults hits them. `scripts/soak` runs a long series.

use crate::namespaces::{Place, hosts};
use crate::support::*;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

const MODEL: &str = "granite";
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const API: &str = "127.0.0.1:7000";
/// Nodes give a silent peer up after 6 s.
const LONG_SILENCE: Duration = Duration::from_secs(8);
const SHORT_SILENCE: Duration = Duration::from_millis(700);
/// In the second half of a run, besides the lines that its log keeps.
const MOST_GROWTH_KIB: usize = 256;
/// In a shorter run than this, the second half still fills caches and pools, by up to so much.
const SETTLING_FAULTS: usize = 48;
const SETTLING_KIB: usize = 8 << 10;
/// By then a node has ended its idle threads and trimmed its heap.
const REST: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillRunner,
    FreezeRunner,
    KillNode,
    RestartNode,
    FreezeNode,
    Partition,
}

/// Each round of so many faults has one of every kind.
const FAULTS: [Fault; 6] =
    [Fault::KillRunner, Fault::FreezeRunner, Fault::KillNode, Fault::RestartNode, Fault::FreezeNode, Fault::Partition];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn question(index: usize) -> Value {
    let messages = json!([{"role": "user", "content": "Why is the sky blue? ".repeat(1 + index)}]);
    request(
        MODEL,
        json!({"messages": messages, "stream": true, "max_tokens": 60, "speculate": index.is_multiple_of(2)}),
    )
}

/// The text so far, and whether it was finished. `None` if the node is not there. A hang fails the test.
fn ask(host: &Place, question: &Value) -> Option<(String, bool)> {
    let (mut stream, body) = (host.enter(|| TcpStream::connect(API)).ok()?, question.to_string());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(stream, "POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    let (mut bytes, mut piece, start) = (Vec::new(), [0; 4096], std::time::Instant::now());
    while let Ok(count @ 1..) = stream.read(&mut piece) {
        bytes.extend(&piece[..count]);
        assert!(start.elapsed() < PATIENCE, "an answer hangs");
    }
    assert!(start.elapsed() < PATIENCE, "an answer hangs");
    let response = Response { status: 0, head: String::new(), body: String::from_utf8_lossy(&bytes).into() };
    let events = response.events();
    let text = events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect();
    Some((text, events.last().is_some_and(|last| last == "[DONE]")))
}

/// A node's resident KiB and its open descriptors.
fn footprint(node: &Node) -> (usize, usize) {
    let process = format!("/proc/{}", node.child.id());
    let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")).unwrap();
    (kib.parse().unwrap(), std::fs::read_dir(format!("{process}/fd")).unwrap().count())
}

/// Its target may have gone by now.
fn try_signal(name: &str, pid: &Value) {
    Command::new("kill").args(["-s", name, &pid.to_string()]).output().unwrap();
}

/// Sets the flag even if the test fails, so that the clients end.
struct Raise<'f>(&'f AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn answers_stay_right_and_nothing_leaks_through_kills_freezes_partitions_and_restarts() {
    let Some([switch, hosts @ ..]) = hosts::<5>() else { return };
    switch.switch(&hosts.each_ref());
    let (home, models) = (Home::new(), tiny(""));
    let start = |index: usize| {
        home.serve_in(hosts[index].clone(), NAMES[index], &["--port=7000", "--models-dir", &models, "--memory=8G"])
    };
    let mut nodes: Vec<Node> = (0..4).map(start).collect();
    nodes.iter().for_each(|node| node.await_members(4));
    let (count, mut state) = (setting("SOAK_FAULTS", 6) as usize, setting("SOAK_SEED", 1));
    let split = format!("--split={}", ["pipeline", "expert", "tensor"][state as usize % 3]);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    nodes[0].load(MODEL, &[&split, "--transport=tcp", "--kv-type=f32"]);
    let expected: Vec<_> = (0..4).map(|index| ask(&hosts[index], &question(index)).unwrap().0).collect();
    assert!(expected.iter().all(|text| text.len() > 20));

    // Node a is only ever frozen and cut off, so a leak adds up there, and its client must always be answered.
    let (done, finished, cut) = (AtomicBool::new(false), [(); 4].map(|()| AtomicUsize::new(0)), AtomicUsize::new(0));
    let turns = std::sync::RwLock::new(());
    let client = |index: usize| {
        while !done.load(Relaxed) {
            match turns.read().ok().and_then(|_turn| ask(&hosts[index], &question(index))) {
                Some((text, true)) => {
                    assert_eq!(text, expected[index]);
                    finished[index].fetch_add(1, Relaxed);
                }
                lost => {
                    let text = lost.map(|(text, _)| text).unwrap_or_default();
                    assert!(index > 0 && expected[index].starts_with(&text), "client {index} was left with {text:?}");
                    cut.fetch_add(usize::from(!text.is_empty()), Relaxed);
                }
            }
            sleep(Duration::from_millis(100));
        }
    };
    let is_restored = |one: &Value| one["state"] == "ready" && one["degraded"] == false && one["running_requests"] == 0;
    let at_rest = |node: &Node| {
        node.await_instance("it is restored", is_restored);
        sleep(if count < SETTLING_FAULTS { Duration::ZERO } else { REST });
        (footprint(node), stdout(node.cli(&["logs"])).len() >> 10)
    };
    let (mut before, mut logged_before, began) = ((0, 0), 0, std::time::Instant::now());
    scope(|scope| {
        let (clients, _raise) = ([0, 1, 2, 3].map(|index| scope.spawn(move || client(index))), Raise(&done));
        let mut round = Vec::new();
        for number in 0..count {
            round.extend(FAULTS.into_iter().filter(|_| number % FAULTS.len() == 0));
            let fault = round.swap_remove(random(round.len()));
            let (anyone, mortal, silence) = (random(4), 1 + random(3), [SHORT_SILENCE, LONG_SILENCE][random(2)]);
            let pids = of_ranks(&nodes[0].await_instance("it is ready", |one| one["state"] == "ready"), "pid");
            let pause = |pid: &Value| {
                try_signal("STOP", pid);
                sleep(silence);
                try_signal("CONT", pid);
            };
            println!("{number}: {fault:?} ({anyone}, {mortal}, {silence:?}) on {} ranks", pids.len());
            match fault {
                Fault::KillRunner => try_signal("KILL", &pids[anyone % pids.len()]),
                Fault::FreezeRunner => pause(&pids[anyone % pids.len()]),
                Fault::FreezeNode => pause(&nodes[anyone].child.id().into()),
                Fault::KillNode => nodes[mortal].kill(),
                Fault::RestartNode => nodes[mortal].terminate(),
                Fault::Partition => {
                    hosts[anyone].cut_off();
                    sleep(silence);
                    hosts[anyone].let_all_pass();
                }
            }
            if matches!(fault, Fault::KillNode | Fault::RestartNode) {
                nodes[mortal] = start(mortal);
            }
            nodes.iter().for_each(|node| node.await_members(4));
            let counts = finished.each_ref().map(|count| count.load(Relaxed));
            eventually("every client has had another answer", || {
                assert!(clients.iter().all(|client| !client.is_finished()));
                finished.iter().zip(counts).all(|(now, then)| now.load(Relaxed) > then).then_some(())
            });
            // An instance returns to its chosen plan only when it is idle.
            if of_ranks(&nodes[0].await_instance("it is listed", |_| true), "pid").len() < 3 {
                let _rest = turns.write();
                nodes[0].await_instance("it is restored", is_restored);
            }
            if number == count / 2 {
                let _rest = turns.write();
                (before, logged_before) = at_rest(&nodes[0]);
            }
        }
    });

    assert_eq!(of_ranks(&nodes[0].await_instance("it is restored", is_restored), "node").len(), 4);
    eventually("only four nodes and their runners are left", || (home.processes().len() == 8).then_some(()));
    let ((after, logged), answers) =
        (at_rest(&nodes[0]), finished.iter().map(|count| count.load(Relaxed)).sum::<usize>());
    let for_log = logged.saturating_sub(logged_before) * 3 / 2;
    let most = if count < SETTLING_FAULTS { SETTLING_KIB } else { MOST_GROWTH_KIB + for_log };
    println!(
        "{split}, {count} faults in {:.0?}: {answers} whole answers, {cut:?} cut with their node",
        began.elapsed()
    );
    println!("heap: {} KiB, then {}; its log kept {logged_before} KiB, then {logged}", before.0, after.0);
    println!("descriptors: {}, then {}", before.1, after.1);
    assert!(after.0 <= before.0 + most, "its heap may grow by {most} KiB");
    eventually("its descriptors are no more than halfway", || (footprint(&nodes[0]).1 <= before.1 + 8).then_some(()));
}

#[test]
#[ignore = "it waits for a minute; scripts/soak runs it"]
fn a_rank_whose_gpu_hangs_is_named_and_replaced_and_the_answer_goes_on() {
    let (home, model) = (Home::new(), "llama-8x2-f32");
    let trigger = home.0.path().join("hang");
    let variables = ["COUNTING_DEVICES=2", "COUNTING_HANGS=1", &format!("COUNTING_FAILS={}", trigger.display())];
    let node = crate::counting::serve(&home, &variables, &["--device=gpu", "--models-dir", &tiny("")]);
    for (engine, split, ranks) in [("native", "tensor", 2), ("libllama", "auto", 1)] {
        let before = of_ranks(&node.load(model, &["--engine", engine, "--split", split]), "pid");
        let ask = || node.chat(model, json!({"cache_prompt": false})).text();
        let (expected, logged) = (ask(), node.log().len());
        std::fs::write(&trigger, "").unwrap();
        assert_eq!(ask(), expected);
        let after = &node.status()["instances"][0];
        assert_has(&node.log()[logged..], &["a step made no progress for 30 s"]);
        let kept = of_ranks(after, "pid").iter().filter(|pid| before.contains(pid)).count();
        assert_eq!((before.len(), kept), (ranks, ranks - 1), "{engine}");
        stdout(node.cli(&["unload", model]));
    }
}
