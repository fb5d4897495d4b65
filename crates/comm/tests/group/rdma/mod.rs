//! RDMA on Soft-RoCE. `scripts/test-rdma` runs the ignored tests, one at a time, on RC and again on UC.
//!
//! Cable `i` joins the devices `rxe(2i)` and `rxe(2i + 1)`, and there are six.

mod cables;
mod causes;
mod faults;
mod resources;

use std::process::Command;
use std::{env, fs, thread};

use pyrosome_comm::{Error, Group, GroupConfig, Listener, Transport, rdma_survey};

use crate::common::{launch, plan};

type Ranks = Vec<(Listener, GroupConfig)>;

fn is_uc() -> bool {
    env::var_os("PYROSOME_RDMA_UC").is_some()
}

/// Ranks on hosts a, b and so on, each with the devices of these numbers.
fn hosts(devices: &[&[usize]], transport: Option<Transport>) -> Ranks {
    let mut ranks = plan(devices.len());
    for ((_, config), own) in ranks.iter_mut().zip(devices) {
        config.rdma_devices = Some(own.iter().map(|number| format!("rxe{number}")).collect());
        (config.transport, config.hosts) = (transport, (0..devices.len()).collect());
        config.names = ('a'..).take(devices.len()).map(String::from).collect();
    }
    ranks
}

fn run(command: &str) -> String {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A command that runs the current test again in a process of its own, behind the words of `wrapper`.
fn child(wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap()).env("PYROSOME_TEST_CHILD", "1");
    command.args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command
}

fn is_child() -> bool {
    env::var_os("PYROSOME_TEST_CHILD").is_some()
}

fn passes_behind(wrapper: &[&str]) {
    let output = child(wrapper).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

fn with_memlock(limit: &str) {
    passes_behind(&["prlimit", limit, "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]);
}

fn sum_is_right(group: &mut Group) {
    let mut values = vec![1.0; 20_000];
    group.all().all_reduce(&mut values).unwrap();
    assert!(values.iter().all(|&value| value == group.size() as f32));
}

/// Checks that two ranks work over TCP with `words` in the reason, and are refused with them if RDMA is demanded.
fn expect_no_rdma(devices: &[&[usize]], words: &str) {
    let reasons = launch(hosts(devices, None), |group| {
        let mut group = group.unwrap();
        sum_is_right(&mut group);
        let link = group.links().remove(0);
        assert_eq!(link.transport, Transport::Tcp);
        link.fallback_reason.unwrap()
    });
    assert!(reasons[0].contains(words) && reasons[0] == reasons[1], "{reasons:?}");
    for error in launch(hosts(devices, Some(Transport::Rdma)), Result::unwrap_err) {
        let start = format!("rank 0 (node a) and rank 1 (node b) cannot use rdma: {}", reasons[0]);
        assert!(matches!(error, Error::TransportRefused { .. }) && error.to_string().starts_with(&start), "{error}");
    }
}

#[test]
fn ranks_without_a_device_fall_back_or_are_refused() {
    let survey = rdma_survey();
    assert!(survey.devices.is_empty() || (survey.library_error.is_none() && survey.list_errno.is_none()));
    let has_rdma = !survey.devices.is_empty() || fs::read_dir("/sys/class/infiniband").is_ok_and(|all| all.count() > 0);
    let words = if has_rdma { "on a, " } else { "neither host has RDMA" };
    expect_no_rdma(&[&[1000], &[1001]], words);
    assert_eq!(" RDMA\n".parse::<Transport>().unwrap().to_string(), "rdma");
}
