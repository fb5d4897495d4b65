use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use pyrosome_comm::{Error, GroupConfig};

use crate::common::{PATIENCE, bytes, network, on_each_transport, run_with, transports};

#[test]
fn a_passed_deadline_names_the_late_rank_to_everyone() {
    for transport in transports() {
        let configure = |config: &mut GroupConfig| {
            config.transport = Some(transport);
            config.names = ["a", "b", "c"].map(String::from).into();
            if config.rank == 0 {
                config.timeout = Duration::from_millis(300);
            }
        };
        let others_gave_up = Barrier::new(3);
        let errors = run_with(3, configure, |mut group| {
            let outcome = match group.rank() {
                0 => group.receive(2, 0).map(drop),
                1 => group.all().all_reduce(&mut [1.0]),
                _ => Ok(()),
            };
            others_gave_up.wait();
            let error = outcome.and_then(|()| group.all().all_reduce(&mut [1.0])).unwrap_err();
            assert_eq!(group.check().unwrap_err().to_string(), error.to_string());
            error
        });
        for error in &errors[..2] {
            assert!(
                matches!(error, Error::Timeout { .. }) && error.to_string().starts_with("rank 2 (node c) "),
                "{error}"
            );
        }
        assert!(matches!(errors[2], Error::Expelled { .. }), "{}", errors[2]);
    }
}

#[test]
fn a_send_that_nobody_takes_has_a_deadline_too() {
    let message = vec![0; 8 << 20];
    for transport in transports() {
        let configure = |config: &mut GroupConfig| {
            (config.transport, config.timeout) = (Some(transport), Duration::from_millis(300));
        };
        let gave_up = Barrier::new(2);
        let errors = run_with(2, configure, |mut group| {
            let attempts = if group.rank() == 0 { 40 } else { 0 };
            let error = (0..attempts).find_map(|_| group.send(1, 0, &message).err());
            gave_up.wait();
            error
        });
        assert!(matches!(&errors[0], Some(Error::Timeout { peer, .. }) if peer.rank == 1), "{errors:?}");
    }
}

#[test]
fn a_busy_rank_is_not_taken_for_dead() {
    let silence = Duration::from_secs(2);
    let configure = |config: &mut GroupConfig| {
        config.silence = silence;
        config.transport = (config.rank == 0).then_some(network());
    };
    let sums = run_with(3, configure, |mut group| {
        if group.rank() == 2 {
            thread::sleep(2 * silence);
        }
        let mut values = [1.0];
        group.all().all_reduce(&mut values).unwrap();
        values[0]
    });
    assert_eq!(sums, [3.0; 3]);
}

#[test]
fn leaving_delivers_what_was_sent_and_fails_only_those_who_wait_for_more() {
    let message = bytes(6, 20 << 20);
    for transport in transports() {
        let has_left = Barrier::new(3);
        run_with(
            3,
            |config| config.transport = Some(transport),
            |mut group| {
                if group.rank() == 2 {
                    group.send(0, 0, &message).unwrap();
                    group.send(0, 1, b"small").unwrap();
                    drop(group);
                    has_left.wait();
                    return;
                }
                has_left.wait();
                if group.rank() == 0 {
                    assert_eq!(group.receive(2, 1).unwrap(), b"small");
                    assert!(group.receive(2, 0).unwrap() == message);
                }
                let errors = [
                    group.receive_within(2, 0, PATIENCE).unwrap_err(),
                    group.send(2, 0, b"").unwrap_err(),
                    group.all().barrier().unwrap_err(),
                ];
                assert!(
                    errors.iter().all(|error| matches!(error, Error::Left { peer } if peer.rank == 2)),
                    "{errors:?}"
                );
                group.check().unwrap();
                group.among(&[0, 1]).unwrap().barrier().unwrap();
            },
        );
    }
}

#[test]
fn ranks_may_leave_together_with_unread_messages() {
    let message = vec![0; 20 << 20];
    on_each_transport(3, |mut group| {
        let outcome = group.send((group.rank() + 1) % 3, 0, &message);
        assert!(matches!(outcome, Ok(()) | Err(Error::Left { .. })), "{outcome:?}");
        group.check().unwrap();
    });
}
