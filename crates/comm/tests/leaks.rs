//! Alone in its process, since it counts what the process holds.
#![cfg(target_os = "linux")]

mod common;

use std::time::Duration;
use std::{fs, thread};

use common::{TRANSPORTS, random, run_with};

fn descriptors_and_segments() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    (fs::read_dir("/proc/self/fd").unwrap().count(), maps.lines().filter(|line| line.contains("/dev/shm/")).count())
}

#[test]
fn groups_that_come_and_go_in_any_order_leave_nothing_behind() {
    let before = descriptors_and_segments();
    for round in 0..200 {
        let sums = run_with(
            3,
            |config| config.transport = Some(TRANSPORTS[round % 2]),
            |mut group| {
                let mut delays = random(round * 3 + group.rank()).map(|draw| Duration::from_micros(draw % 2000));
                let mut values = [1.0; 100];
                thread::sleep(delays.next().unwrap());
                group.all().all_reduce(&mut values).unwrap();
                thread::sleep(delays.next().unwrap());
                values[99]
            },
        );
        assert_eq!(sums, [3.0; 3]);
    }
    assert_eq!(descriptors_and_segments(), before);
}
