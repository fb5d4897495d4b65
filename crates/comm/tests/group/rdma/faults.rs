use std::sync::Barrier;
use std::time::Duration;

use pyrosome_comm::{Error, Transport};

use super::cables::busy_devices;
use super::{Ranks, expect_no_rdma, hosts, is_child, is_uc, run, sum_is_right, with_memlock};
use crate::collectives::{bits, check_every_collective, plain_sum};
use crate::common::{floats, launch};

/// Drops a share of what a device sends, while it lives.
struct Loss(usize);

impl Loss {
    fn at(device: usize, percent: u32) -> Self {
        run(&format!("tc qdisc add dev veth{device} root netem limit 100000 loss {percent}%"));
        Self(device)
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        run(&format!("tc qdisc del dev veth{} root", self.0));
    }
}

/// Two ranks on one cable that give a lost message up after a few seconds.
fn impatient(cable: usize, transport: Option<Transport>) -> Ranks {
    let mut ranks = hosts(&[&[2 * cable], &[2 * cable + 1]], transport);
    // Only a lost link is timed by this. Heartbeats are frequent enough for a guest that stalls.
    ranks.iter_mut().for_each(|(_, config)| config.silence = Duration::from_secs(4));
    ranks
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_cable_that_passes_nothing_is_named_and_a_second_one_is_found() {
    // With the other end's hardware address known for good, only the test message can tell.
    let address = std::fs::read_to_string("/sys/class/net/veth9/address").unwrap();
    run(&format!("ip neighbour replace 10.77.4.2 lladdr {} dev veth8", address.trim()));
    let address = std::fs::read_to_string("/sys/class/net/veth8/address").unwrap();
    run(&format!("ip neighbour replace 10.77.4.1 lladdr {} dev veth9", address.trim()));
    let _loss = Loss::at(9, 100);
    expect_no_rdma(&[&[8], &[9]], "no test message passed between rxe8 (10.77.4.1) and rxe9 (10.77.4.2)");

    // Devices are tried by name, so the dead cable comes first.
    let _other = Loss::at(1, 100);
    let ranks = hosts(&[&[0, 2], &[1, 3]], Some(Transport::Rdma));
    let busy = busy_devices(|| drop(launch(ranks, |group| sum_is_right(&mut group.unwrap()))));
    assert!(busy.ends_with(&[2, 3]), "{busy:?}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_last_message_that_is_lost_fails_the_link_long_before_the_timeout() {
    let together = Barrier::new(2);
    let errors = launch(impatient(2, Some(Transport::Rdma)), |group| {
        let mut group = group.unwrap();
        together.wait();
        let _loss = (group.rank() == 0).then(|| (Loss::at(4, 100), group.send(1, 0, b"lost").unwrap()));
        group.receive(1 - group.rank(), 0).unwrap_err()
    });
    assert!(errors.iter().any(|error| matches!(error, Error::LinkFailed { .. })), "{errors:?}");
    assert!(errors.iter().all(|error| error.to_string().contains("RDMA message")), "{errors:?}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn one_percent_loss_never_gives_a_wrong_sum() {
    let _loss = [Loss::at(6, 1), Loss::at(7, 1)];
    // A round is 50 packets, so UC gets through all of them once in 10^13 runs. RC sends again.
    let (sum, rounds) = (bits(&plain_sum(&[0, 1], 25_000)), if is_uc() { 60 } else { 6 });
    let ranks = if is_uc() { impatient(3, None) } else { hosts(&[&[6], &[7]], None) };
    launch(ranks, |group| {
        let mut group = group.unwrap();
        let outcome = (0..rounds).try_for_each(|_| {
            let mut values = floats(group.rank(), sum.len());
            group.all().all_reduce(&mut values).map(|()| assert!(bits(&values) == sum))
        });
        match outcome {
            Ok(()) => assert!(!is_uc() || group.links()[0].transport == Transport::Tcp),
            Err(error) => assert!(is_uc() && error.to_string().contains("RDMA message"), "{error}"),
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_modest_memlock_limit_gives_ends_of_different_sizes() {
    if !is_child() {
        return with_memlock("--memlock=1572864");
    }
    launch(hosts(&[&[0], &[1]], Some(Transport::Rdma)), |group| {
        check_every_collective(&mut group.unwrap(), &[0, 1], &[200_000]);
    });
}
