//! Ranks as real processes that are killed, suspended and resumed.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, io, thread};

use common::moe::Layer;
use common::{LOOPBACK, PATIENCE, sized, transports};
use pyrosome_comm::ep::{self, Layout};
use pyrosome_comm::{ClusterKey, Error, Group, GroupConfig, Listener, Transport};
use rustix::process::{Pid, Signal, kill_process};

const SHORT_SILENCE: Duration = Duration::from_secs(3);

/// Not a test: the program of each child. It takes orders on standard input and reports on standard error.
#[test]
#[ignore = "started by the other tests"]
fn rank_process() {
    let Ok(settings) = env::var("RANK_SETTINGS") else { return };
    let mut group = match settings.split(' ').collect::<Vec<_>>()[..] {
        [rank, key, transport, silence, masking] => connect(rank, key, transport, silence, masking),
        [invitation] => {
            Group::rejoin(&Vec::from_iter(invitation.split(',').map(|byte| byte.parse().unwrap()))).unwrap()
        }
        _ => panic!("{settings}"),
    };
    for order in io::stdin().lines().map(Result::unwrap) {
        eprintln!("started");
        match obey(&mut group, &order) {
            Ok(()) => eprintln!("done"),
            Err(error) => {
                eprintln!("{error}");
                // No goodbye: to the others this looks like a second death.
                std::process::exit(1);
            }
        }
    }
}

fn connect(rank: &str, key: &str, transport: &str, silence: &str, masking: &str) -> Group {
    let listener = Listener::bind(LOOPBACK).unwrap();
    eprintln!("{}", listener.port());
    let ports = io::stdin().lines().next().unwrap().unwrap();
    let addresses = ports.split(' ').map(|port| SocketAddr::new(LOOPBACK, port.parse().unwrap())).collect();
    let mut config = GroupConfig::new(rank.parse().unwrap(), addresses, key.parse().unwrap(), 1);
    config.transport = transports().into_iter().find(|known| known.to_string() == transport);
    (config.connect_timeout, config.silence) = (PATIENCE, Duration::from_secs(silence.parse().unwrap()));
    config.masking = masking.parse().unwrap();
    Group::connect(listener, config).unwrap()
}

fn layers() -> [Layer; 3] {
    Layer::in_every_layout(&[60; 4]).map(|layer| Layer { hidden: sized(4000, 1000), ..layer })
}

/// Dispatches in every layout, and then combines without `victim`, which waits to be killed.
fn lose_between_dispatch_and_combine(group: &mut Group, victim: usize) -> Result<(), Error> {
    let batch = layers()[0].batch(group.rank());
    let received = layers().map(|layer| layer.dispatch(group, &batch).unwrap());
    eprintln!("dispatched");
    if group.rank() == victim {
        thread::sleep(PATIENCE);
    }
    for (layer, received) in layers().iter().zip(received) {
        layer.check(&batch, &layer.combine(group, &batch, received)?, &[victim], &[]);
    }
    eprintln!("{:?}: {}", group.masked(), group.mask_reason(victim).unwrap());
    Ok(())
}

/// Runs layers until `victim` is lost at any point of one, and then one more without it.
fn outlive(group: &mut Group, victim: usize) -> Result<(), Error> {
    let layer = Layer { hidden: 30_000, ..Layer::new(&[40; 4], Layout::Slots { max_tokens: 40 }) };
    let batch = layer.batch(group.rank());
    let mut all_have_noticed = false;
    while !all_have_noticed {
        let (handle, rows) = layer.dispatch(group, &batch)?;
        ep::combine(group, &handle, layer.sum(&batch), &rows)?.receive(group, &[], &mut batch.rows.clone())?;
        let others: Vec<_> = (0..4).filter(|&rank| rank != victim).collect();
        let mut noticed = [f32::from(group.masked()[victim])];
        if group.rank() != victim {
            group.among(&others)?.all_reduce(&mut noticed)?;
        }
        all_have_noticed = noticed == [3.0];
    }
    layer.verify(group, &[victim]);
    Ok(())
}

fn obey(group: &mut Group, order: &str) -> Result<(), Error> {
    match order.split_once(' ') {
        Some(("receive", from)) => group.receive(from.parse().unwrap(), 0).map(drop),
        Some(("reduce", times)) => (0..times.parse::<u64>().unwrap()).try_for_each(|_| {
            let mut values = [1.0; 1024];
            group.all().all_reduce(&mut values)?;
            assert_eq!(values, [group.size() as f32; 1024]);
            Ok(())
        }),
        Some(("lose", victim)) => lose_between_dispatch_and_combine(group, victim.parse().unwrap()),
        Some(("outlive", victim)) => outlive(group, victim.parse().unwrap()),
        Some(("readmit", rank)) => {
            let invitation = group.invite(rank.parse().unwrap())?;
            eprintln!("{}", Vec::from_iter(invitation.bytes().iter().map(u8::to_string)).join(","));
            group.admit(invitation)
        }
        Some(("verify", _)) => {
            layers().iter().for_each(|layer| drop(layer.verify(group, &[])));
            group.all().barrier()
        }
        _ => loop {
            group.check()?;
            thread::sleep(Duration::from_millis(10));
        },
    }
}

struct Rank {
    child: Child,
    reports: Receiver<String>,
}

impl Rank {
    fn spawn(settings: String) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["rank_process", "--exact", "--ignored", "--nocapture"])
            .env("RANK_SETTINGS", settings)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (sender, reports) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, reports }
    }

    fn tell(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn start(&self, order: &str) {
        self.tell(order);
        self.expect("started");
    }

    fn report(&self) -> String {
        self.reports.recv_timeout(PATIENCE).unwrap()
    }

    #[track_caller]
    fn expect(&self, text: &str) {
        let report = self.report();
        assert!(report.contains(text), "expected {text:?}, got {report:?}");
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn connected<const SIZE: usize>(transport: Transport, silence: Duration) -> [Rank; SIZE] {
    connected_with(transport, silence, false)
}

fn connected_with<const SIZE: usize>(transport: Transport, silence: Duration, masking: bool) -> [Rank; SIZE] {
    let key = ClusterKey::generate().unwrap().to_hex();
    let ranks =
        std::array::from_fn(|rank| Rank::spawn(format!("{rank} {key} {transport} {} {masking}", silence.as_secs())));
    let ports = ranks.each_ref().map(Rank::report).join(" ");
    ranks.iter().for_each(|rank| rank.tell(&ports));
    ranks.iter().for_each(|rank| rank.start("reduce 1"));
    ranks.iter().for_each(|rank| rank.expect("done"));
    ranks
}

fn on_each_transport_at_once(scenario: impl Fn(Transport) + Sync) {
    let scenario = &scenario;
    thread::scope(|scope| {
        for transport in transports() {
            scope.spawn(move || scenario(transport));
        }
    });
}

#[test]
fn a_killed_rank_wakes_every_survivor_whatever_it_waits_for() {
    on_each_transport_at_once(|transport| {
        // Neither silence nor a timeout can end these waits within the test's patience.
        let ranks: [_; 5] = connected(transport, 10 * PATIENCE);
        for (rank, order) in ranks.iter().zip(["receive 1", "receive 0", "reduce 1", "check"]) {
            rank.start(order);
        }
        ranks[4].signal(Signal::KILL);
        ranks[..4].iter().for_each(|rank| rank.expect("rank 4 died"));
    });
}

#[test]
fn survivors_that_exit_are_not_blamed_by_one_that_looks_late() {
    on_each_transport_at_once(|transport| {
        let mut ranks: [_; 3] = connected(transport, 10 * PATIENCE);
        ranks.iter().for_each(|rank| rank.start("reduce 1000000000"));
        ranks[0].signal(Signal::STOP);
        ranks[2].signal(Signal::KILL);
        ranks[1].expect("rank 2 died");
        ranks[1].child.wait().unwrap();
        ranks[0].signal(Signal::CONT);
        ranks[0].expect("rank 2 died");
    });
}

#[test]
fn a_short_suspension_recovers() {
    on_each_transport_at_once(|transport| {
        let ranks: [_; 3] = connected(transport, Duration::from_secs(10));
        ranks[1].start("reduce 20");
        ranks[1].signal(Signal::STOP);
        ranks[0].start("reduce 20");
        ranks[2].start("reduce 20");
        thread::sleep(Duration::from_millis(1500));
        ranks[1].signal(Signal::CONT);
        ranks.iter().for_each(|rank| rank.expect("done"));
    });
}

#[test]
fn a_long_suspension_is_named_and_the_sleeper_blames_nobody() {
    on_each_transport_at_once(|transport| {
        let ranks: [_; 3] = connected(transport, SHORT_SILENCE);
        ranks.iter().for_each(|rank| rank.start("reduce 1000000000"));
        ranks[1].signal(Signal::STOP);
        ranks[0].expect("rank 1 gave no sign of life for 3s");
        ranks[2].expect("rank 1 gave no sign of life for 3s");
        ranks[1].signal(Signal::CONT);
        ranks[1].expect("the group gave up on this rank");
    });
}

#[test]
fn a_group_that_is_suspended_as_a_whole_carries_on() {
    on_each_transport_at_once(|transport| {
        let ranks: [_; 2] = connected(transport, SHORT_SILENCE);
        ranks[0].start("reduce 1");
        ranks.iter().for_each(|rank| rank.signal(Signal::STOP));
        thread::sleep(SHORT_SILENCE + Duration::from_secs(1));
        ranks[0].signal(Signal::CONT);
        thread::sleep(Duration::from_millis(400));
        ranks[1].signal(Signal::CONT);
        ranks[1].start("reduce 1");
        ranks.iter().for_each(|rank| rank.expect("done"));
    });
}

#[test]
fn sigterm_ends_a_rank_that_waits_for_a_frozen_one() {
    on_each_transport_at_once(|transport| {
        let [mut waiting, frozen] = connected(transport, 10 * PATIENCE);
        frozen.signal(Signal::STOP);
        waiting.start("reduce 1");
        thread::sleep(Duration::from_millis(100));
        waiting.signal(Signal::TERM);
        assert_eq!(waiting.child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn connected_ranks_have_no_named_segment_that_a_kill_could_leave_behind() {
    for rank in &connected::<3>(Transport::Shm, PATIENCE) {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", rank.child.id())).unwrap();
        let segments: Vec<_> =
            maps.lines().filter(|line| line.contains("/dev/shm/") && line.contains("rw-s")).collect();
        assert!(segments.len() == 2 && segments.iter().all(|line| line.ends_with("(deleted)")), "{segments:?}");
    }
}

#[test]
fn a_rank_killed_between_dispatch_and_combine_is_masked_and_a_new_process_takes_its_place() {
    on_each_transport_at_once(|transport| {
        let mut ranks: [_; 4] = connected_with(transport, PATIENCE, true);
        ranks.iter().for_each(|rank| rank.start("lose 1"));
        ranks.iter().for_each(|rank| rank.expect("dispatched"));
        ranks[1].signal(Signal::KILL);
        for survivor in [0, 2, 3] {
            ranks[survivor].expect("[false, true, false, false]: rank 1 died");
            ranks[survivor].expect("done");
            ranks[survivor].start("readmit 1");
        }
        let invitations = [0, 2, 3].map(|survivor| ranks[survivor].report());
        assert!(invitations.iter().all(|invitation| *invitation == invitations[0]));
        ranks[1] = Rank::spawn(invitations[0].clone());
        [0, 2, 3].into_iter().for_each(|survivor| ranks[survivor].expect("done"));
        ranks.iter().for_each(|rank| rank.start("verify all"));
        ranks.iter().for_each(|rank| rank.expect("done"));
    });
}

#[test]
fn without_masking_that_death_fails_every_combine() {
    on_each_transport_at_once(|transport| {
        let ranks: [_; 4] = connected(transport, PATIENCE);
        ranks.iter().for_each(|rank| rank.start("lose 3"));
        ranks.iter().for_each(|rank| rank.expect("dispatched"));
        ranks[3].signal(Signal::KILL);
        ranks[..3].iter().for_each(|rank| rank.expect("rank 3 died"));
    });
}

#[test]
fn a_rank_killed_or_frozen_in_the_middle_of_a_transfer_is_masked() {
    for (signal, silence) in [(Signal::KILL, PATIENCE), (Signal::STOP, SHORT_SILENCE)] {
        on_each_transport_at_once(|transport| {
            let ranks: [_; 4] = connected_with(transport, silence, true);
            ranks.iter().for_each(|rank| rank.start("outlive 0"));
            thread::sleep(Duration::from_millis(500));
            ranks[0].signal(signal);
            ranks[1..].iter().for_each(|rank| rank.expect("done"));
        });
    }
}
