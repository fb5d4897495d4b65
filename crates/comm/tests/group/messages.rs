use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use pyrosome_comm::Error;

use crate::common::{PATIENCE, bytes, on_each_transport, random, run_with, sized, transports};

#[test]
fn each_tag_keeps_its_order_and_none_blocks_another() {
    let messages: Vec<_> = random(1)
        .take(300)
        .enumerate()
        .map(|(index, draw)| ([0, 1, u16::MAX][index % 3], bytes(index, (draw % (1 << ((draw >> 32) % 22))) as usize)))
        .collect();
    on_each_transport(2, |mut group| {
        let other = 1 - group.rank();
        messages.iter().for_each(|(tag, message)| group.send(other, *tag, message).unwrap());
        for wanted in [u16::MAX, 1, 0] {
            for (tag, message) in messages.iter().filter(|(tag, _)| *tag == wanted) {
                assert!(group.receive(other, *tag).unwrap() == *message);
            }
        }
    });
}

#[test]
fn ranks_that_all_send_huge_messages_first_do_not_deadlock() {
    let data = bytes(2, sized(256 << 20, 100 << 20));
    // Beyond the send queue and the read-ahead together, so that every sender has to wait.
    for &(size, length, count) in &[(2, data.len(), 1), (3, 70 << 20, 2)][..sized(2, 1)] {
        on_each_transport(size, |mut group| {
            let rank = group.rank();
            (0..count).for_each(|_| group.send((rank + 1) % size, 0, &data[..length]).unwrap());
            (0..count).for_each(|_| assert!(group.receive((rank + size - 1) % size, 0).unwrap() == data[..length]));
        });
    }
}

#[test]
fn queued_data_flows_while_the_sender_is_elsewhere() {
    let message = bytes(3, sized(30 << 20, 8 << 20));
    let (done, wait_for_done) = mpsc::channel();
    let wait_for_done = Mutex::new(wait_for_done);
    on_each_transport(2, |mut group| {
        if group.rank() == 0 {
            group.send(1, 0, &message).unwrap();
            wait_for_done.lock().unwrap().recv_timeout(PATIENCE).unwrap();
        } else {
            assert!(group.receive(0, 0).unwrap() == message);
            done.send(()).unwrap();
        }
    });
}

#[test]
fn a_sender_runs_ahead_of_a_busy_receiver_but_not_without_limit() {
    let (message, count) = (bytes(4, 2 << 20), sized(100, 52));
    for transport in transports() {
        let (ahead, finished) = (Barrier::new(2), AtomicBool::new(false));
        run_with(
            2,
            |config| config.transport = Some(transport),
            |mut group| {
                if group.rank() == 0 {
                    // More than the send queue holds, so the receiver's service thread must be reading.
                    let outcome = (0..32).try_for_each(|_| group.send(1, 0, &message));
                    ahead.wait();
                    outcome.unwrap();
                    (32..count).for_each(|_| group.send(1, 0, &message).unwrap());
                    finished.store(true, Ordering::SeqCst);
                } else {
                    ahead.wait();
                    thread::sleep(Duration::from_millis(500));
                    assert!(!finished.load(Ordering::SeqCst));
                    (0..count).for_each(|_| assert!(group.receive(0, 0).unwrap() == message));
                }
            },
        );
    }
}

#[test]
fn no_wake_up_is_lost_around_the_moment_of_falling_asleep() {
    on_each_transport(2, |mut group| {
        let other = 1 - group.rank();
        for (round, draw) in (0..200_u8).zip(random(5)) {
            if usize::from(round) % 2 == other {
                assert_eq!(group.receive(other, 0).unwrap(), [round]);
            } else {
                thread::sleep(Duration::from_micros(1200 + draw % 600));
                group.send(other, 0, &[round]).unwrap();
            }
        }
    });
}

#[test]
fn waiting_in_vain_and_a_wrong_length_do_no_harm() {
    on_each_transport(2, |mut group| {
        let other = 1 - group.rank();
        assert_eq!(group.receive_within(other, 0, Duration::ZERO).unwrap(), None);
        assert_eq!(group.receive_within(other, 0, Duration::from_millis(20)).unwrap(), None);
        group.all().barrier().unwrap();
        ["three", "four", "polled", "last"].iter().for_each(|word| group.send(other, 0, word.as_bytes()).unwrap());

        let mut out = [0; 4];
        let error = group.receive_into(other, 0, &mut out).unwrap_err();
        assert!(matches!(error, Error::LengthMismatch { expected: 4, found: 5, .. }), "{error}");
        group.receive_into(other, 0, &mut out).unwrap();
        assert_eq!(&out, b"four");
        let polled =
            std::iter::repeat_with(|| group.receive_within(other, 0, Duration::ZERO).unwrap()).flatten().next();
        assert_eq!(polled.unwrap(), b"polled");
        assert_eq!(group.receive_within(other, 0, Duration::MAX).unwrap().unwrap(), b"last");
    });
}
