//! Ranks in namespaces of their own and with their own environment, as containers have them.
//!
//! Where the system allows no user namespaces, the tests that need them say so and pass.
#![cfg(target_os = "linux")]

mod common;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use common::moe::Layer;
use common::table::Table;
use common::{PATIENCE, run_with};
use pyrosome_comm::engram::{Access, Engram};
use pyrosome_comm::{Bootstrap, Group};
use rustix::process::{Signal, getpid, kill_process};

/// Two network namespaces, a and b, with two cables between them.
const NETWORK: &str = "mount -t tmpfs tmpfs /run; ip netns add a; ip netns add b
    for cable in 0 1; do
        ip link add net$cable netns a type veth peer name net$cable netns b
        ip -n a address add 10.9.$cable.1/24 dev net$cable; ip -n b address add 10.9.$cable.2/24 dev net$cable
        ip -n a link set net$cable up; ip -n b link set net$cable up
    done
    for attempt in $(seq 600); do
        if [ $( (ip -n a link; ip -n b link) | grep -c 'state UP') = 4 ]; then break; else sleep 0.1; fi
    done";
const CAN_MAKE_NETWORK: &str = "mount -t tmpfs tmpfs /run; ip netns add a; ip link add one type veth peer name two";
const OWN_SHARED_MEMORY: &str = "mount -t tmpfs -o size=64m tmpfs /dev/shm";

/// Not a test: the program of each child. Its ranks are threads, and each reports one line on standard error.
#[test]
#[ignore = "started by the other tests"]
fn container_process() {
    let Ok(ranks) = env::var("RANKS") else { return };
    let (ranks, size) = ranks.split_once('/').unwrap();
    let size = size.parse().unwrap();
    if ranks == "all" {
        run_with(size, |_| {}, work);
        return;
    }
    thread::scope(|scope| {
        for rank in ranks.split(',').map(|rank| rank.parse().unwrap()) {
            scope.spawn(move || {
                let (mut bootstrap, mut round) = (Bootstrap::new(rank, size), 0);
                (bootstrap.connect_timeout, bootstrap.silence) = (Duration::from_secs(10), PATIENCE);
                let connected = bootstrap.connect(|bytes| {
                    round += 1;
                    Ok(gather_through_files(round, rank, size, bytes))
                });
                connected.map_or_else(|error| report(rank, &error.to_string()), work);
            });
        }
    });
}

fn gather_through_files(round: usize, rank: usize, size: usize, bytes: &[u8]) -> Vec<Vec<u8>> {
    let (path, start) = (|rank| format!("{round}-{rank}"), Instant::now());
    fs::write(path(rank) + "-partial", bytes).and_then(|()| fs::rename(path(rank) + "-partial", path(rank))).unwrap();
    while !(0..size).all(|rank| Path::new(&path(rank)).exists()) {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(5));
    }
    (0..size).map(|rank| fs::read(path(rank)).unwrap()).collect()
}

/// Past the test harness, and in one write, since several processes share the stream.
fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn report(rank: usize, text: &str) {
    say(&format!("rank {rank}: {text}"));
}

fn kill_rank_0_while_it_offers_a_table(mut group: Group) {
    group.all().barrier().unwrap();
    if group.rank() == 0 {
        group.set_interrupt(|| kill_process(getpid(), Signal::KILL).is_ok());
        drop(Engram::create(&mut group, &[4], 1 << 20));
    } else {
        let link = group.links()[0].transport;
        report(1, &format!("over {link}, {}", group.receive(0, 0).unwrap_err()));
    }
}

fn work(mut group: Group) {
    let (rank, size) = (group.rank(), group.size());
    if env::var("KILL_RANK_0").is_ok() {
        return kill_rank_0_while_it_offers_a_table(group);
    }
    let mut rows = vec![4; size];
    rows[0] = env::var("MEGABYTES_AT_RANK_0").map_or(4, |text| text.parse().unwrap());
    let table = Table { rows: vec![rows], row_bytes: 1 << 20 };
    let engram = table.create(&mut group);
    let maps_first = group.all().all_gather(&[(engram.access()[0] == Access::Mapped).into()]).unwrap();
    assert!(!engram.is_all_mapped() || maps_first.concat() == vec![1; size], "rank 0 could leave too early");
    if rank == 0 && env::var("FILL_SHARED_MEMORY").is_ok() {
        assert!(fs::write("/dev/shm/filler", vec![1; 65 << 20]).is_err());
    }
    group.all().barrier().unwrap();
    for layer in Layer::in_every_layout(&vec![50; size]) {
        Layer { hidden: 3000, ..layer }.verify(&mut group, &[]);
    }
    let wanted = table.draw(0, rank, 6);
    assert!(table.fetch(&engram, &mut group, &wanted).unwrap() == table.expected(0, &wanted));
    group.all().barrier().unwrap();

    let link =
        |link: pyrosome_comm::LinkInfo| format!("{} {}", link.transport, link.fallback_reason.unwrap_or_default());
    let links: Vec<_> = group.links().into_iter().map(link).collect();
    let access = match &engram.access()[0] {
        Access::Mapped => "mapped",
        Access::Requested { reason } => reason,
    };
    let counters = fs::read_to_string("/proc/net/dev").unwrap();
    let busy = counters.lines().filter_map(|line| {
        let (name, counts) = line.split_once(':')?;
        (counts.split_whitespace().next()?.parse::<u64>().ok()? > 100_000).then_some(name.trim())
    });
    let busy: Vec<_> = busy.collect();
    report(rank, &format!("hosts {:?}; links {links:?}; table: {access}; busy {busy:?}", group.hosts()));
}

/// Runs a script in which `run PREFIX...` starts a child, and returns the ranks' reports in order.
fn run(unshare: &[&str], script: &str, size: usize) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(if unshare.is_empty() { "env" } else { "unshare" });
    let script =
        format!("run() {{ \"$@\" \"$PROGRAM\" container_process --exact --ignored --nocapture; }}\n{script}\nwait");
    for variable in ["PYROSOME_TRANSPORT", "PYROSOME_CLUSTER_KEY", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"] {
        command.env_remove(variable);
    }
    command.args(unshare).args(["sh", "-ec", &script]).env("PROGRAM", env::current_exe().unwrap());
    let output = String::from_utf8(command.current_dir(&folder).output().unwrap().stderr).unwrap();
    let mut reports: Vec<_> = output.lines().map(String::from).collect();
    reports.sort();
    assert!(reports.len() == size && reports.iter().all(|line| line.starts_with("rank ")), "{output}");
    reports
}

fn is_allowed(script: &str) -> bool {
    let status = Command::new("unshare").args(["-Urmn", "sh", "-ec", script]).stderr(Stdio::null()).status();
    let allowed = status.is_ok_and(|status| status.success());
    if !allowed {
        say(&format!("not run: `{script}` fails in a user namespace here"));
    }
    allowed
}

fn with_shared_memory(options: &str, variables: &str, size: usize) -> Option<Vec<String>> {
    let mount = format!("mount -t tmpfs -o {options} tmpfs /dev/shm");
    let script = format!("{mount}; run env RANKS=all/{size} {variables}; rm -f /dev/shm/filler; ls /dev/shm >&2");
    is_allowed(&mount).then(|| run(&["-Urm"], &script, size))
}

#[track_caller]
fn expect(reports: &[String], text: &str) {
    assert!(reports.iter().all(|report| report.contains(text)), "expected {text:?} in {reports:#?}");
}

#[test]
fn twelve_ranks_all_share_64_megabytes_that_someone_else_then_fills() {
    let Some(reports) = with_shared_memory("size=64m", "FILL_SHARED_MEMORY=1", 12) else { return };
    expect(&reports, &format!("hosts {:?}", [0; 12]));
}

#[test]
fn a_table_too_large_for_shared_memory_is_read_over_the_link() {
    let Some(reports) = with_shared_memory("size=64m", "MEGABYTES_AT_RANK_0=70", 2) else { return };
    expect(&reports[1..], r#"links ["shm "]; table: /dev/shm is full at rank 0 (in Docker, raise --shm-size)"#);
}

#[test]
fn pairs_that_find_no_room_fall_back_with_the_reason() {
    let Some(reports) = with_shared_memory("size=100k", "", 4) else { return };
    let all = reports.concat();
    assert!(all.contains("\"shm \"") && all.contains("\"tcp /dev/shm is full at rank"), "{reports:#?}");
    expect(&with_shared_memory("ro", "", 2).unwrap(), "tcp shared memory failed at rank 0: Read-only file system");
}

#[test]
fn two_containers_with_their_own_ipc_are_two_hosts() {
    if is_allowed(OWN_SHARED_MEMORY) {
        let container = |ranks| {
            format!("run env RANKS={ranks}/4 unshare -Urmi sh -ec '{OWN_SHARED_MEMORY}; exec \"$0\" \"$@\"' &\n")
        };
        let reports = run(&[], &(container("0,2") + &container("1,3")), 4);
        expect(&reports, "hosts [0, 1, 0, 1]");
        expect(&reports, "tcp the ranks are on different hosts, or in containers with separate /dev/shm");
    }
}

#[test]
fn containers_that_share_dev_shm_share_memory_without_seeing_each_others_processes() {
    if !is_allowed(&format!("{CAN_MAKE_NETWORK}; {OWN_SHARED_MEMORY}; unshare -pf true")) {
        return;
    }
    let apart = ["a", "b"].map(|network| format!("ip netns exec {network} env PYROSOME_TRANSPORT=shm"));
    for places in [["ip netns exec a"; 2].map(String::from), apart] {
        let container = |rank: usize| format!("run {} env RANKS={rank}/2 unshare -pfi &\n", places[rank]);
        let (first, second) = (container(0), container(1));
        let script =
            format!("{NETWORK}; ip -n a link set lo up; {OWN_SHARED_MEMORY}\n{first}{second}wait; ls /dev/shm >&2");
        expect(&run(&["-Urmn"], &script, 2), r#"links ["shm "]; table: mapped"#);
    }
}

#[test]
fn links_and_tables_never_have_a_name_that_a_kill_could_leave_behind() {
    if is_allowed(OWN_SHARED_MEMORY) {
        // Making or removing a name sets the folder's time.
        let changed = "find /dev/shm -newermt @2 >&2";
        let script = format!("{OWN_SHARED_MEMORY}; touch -d @1 /dev/shm; run env RANKS=all/3; {changed}");
        expect(&run(&["-Urm"], &script, 3), r#"links ["shm ", "shm "]; table: mapped"#);
    }
}

#[test]
fn a_killed_rank_leaves_nothing_behind_in_one_network_or_across_two() {
    const LEFT: &str = r#"for attempt in $(seq 100); do [ -z "$(ls /dev/shm)" ] || sleep 0.1; done; ls /dev/shm >&2"#;
    if !is_allowed(&format!("{CAN_MAKE_NETWORK}; {OWN_SHARED_MEMORY}")) {
        return;
    }
    for other in ["a", "b"] {
        let script = format!(
            "{NETWORK}; ip -n a link set lo up; {OWN_SHARED_MEMORY}; export KILL_RANK_0=1 PYROSOME_TRANSPORT=shm
            run ip netns exec a env RANKS=0/2 2>/dev/null &
            run ip netns exec {other} env RANKS=1/2; wait; {LEFT}"
        );
        expect(&run(&["-Urmn"], &script, 1), "over shm, rank 0 died");
    }
}

#[test]
fn the_named_interface_carries_the_traffic() {
    if !is_allowed(CAN_MAKE_NETWORK) {
        return;
    }
    let unplugged = "run env RANKS=0/2 unshare -n &\nrun env RANKS=1/2 unshare -n &";
    expect(&run(&["-Ur"], unplugged, 2), "no network interface but loopback is up");
    for (variables, busy) in
        [("", "net0"), ("GLOO_SOCKET_IFNAME=net1", "net1"), ("NCCL_SOCKET_IFNAME=^net0,lo", "net1")]
    {
        let host = |name, rank| format!("run ip netns exec {name} env RANKS={rank}/2 {variables} &\n");
        let reports = run(&["-Urmn"], &format!("{NETWORK}\n{}{}", host("a", 0), host("b", 1)), 2);
        expect(&reports, &format!("busy [{busy:?}]"));
        expect(&reports, "hosts [0, 1]");
    }
}

#[test]
fn one_ranks_environment_is_obeyed_or_refused_on_all() {
    let key = format!("PYROSOME_CLUSTER_KEY={}", "7".repeat(64));
    for (first, second, text) in [
        ("", "", r#"links ["shm "]; table: mapped"#),
        (&key, &format!("{key} PYROSOME_TRANSPORT=Auto NCCL_SOCKET_IFNAME=lo"), r#"links ["shm "]"#),
        ("", &key, "rank 1 has PYROSOME_CLUSTER_KEY and rank 0 has not"),
        ("", "PYROSOME_TRANSPORT=' TCP'", r#"links ["tcp "#),
        ("", "PYROSOME_TRANSPORT=rdma9", "\"rdma9\" in PYROSOME_TRANSPORT is not a transport"),
        ("", "NCCL_SOCKET_IFNAME=absent", "NCCL_SOCKET_IFNAME=absent matches no interface"),
        ("PYROSOME_TRANSPORT=shm", "PYROSOME_TRANSPORT=tcp", "cannot use shm: rank 1 is set to use tcp"),
    ] as [(&str, &str, &str); 7]
    {
        expect(&run(&[], &format!("run env RANKS=0/2 {first} &\nrun env RANKS=1/2 {second} &"), 2), text);
    }
}
