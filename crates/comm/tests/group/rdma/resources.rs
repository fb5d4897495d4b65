use std::io::{BufRead, BufReader, Read, stdin};
use std::process::Stdio;

use pyrosome_comm::{Group, Transport};

use super::{child, expect_no_rdma, hosts, is_child, is_uc, run};
use crate::common::launch;

fn link(devices: &[&[usize]]) -> Vec<Group> {
    launch(hosts(devices, Some(Transport::Rdma)), Result::unwrap)
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn links_leave_nothing_in_the_driver_and_reuse_one_protection_domain() {
    let held = || run("rdma resource show rxe10");
    drop(link(&[&[10], &[11]]));
    let (before, groups) = (held(), link(&[&[10], &[11]]));
    assert_ne!(held(), before);
    drop(groups);
    // On UC, more than the budget.
    (0..if is_uc() { 11 } else { 2 }).for_each(|_| drop(link(&[&[10], &[11]])));
    assert_eq!(held(), before);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn queue_pairs_are_budgeted_across_processes_and_outlive_no_kill() {
    if !is_uc() {
        return assert_eq!(Vec::from_iter((0..6).flat_map(|_| link(&[&[11], &[11]]))).len(), 12);
    }
    if is_child() {
        let _ten: Vec<_> = (0..5).map(|_| link(&[&[11], &[11]])).collect();
        println!("holding");
        return drop(stdin().read(&mut [0]));
    }
    let mut holder = child(&[]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(holder.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with("holding")));
    expect_no_rdma(&[&[10], &[11]], "all 10 queue pairs of rxe11 on b are in use; unload a model or restart b");
    holder.kill().unwrap();
    holder.wait().unwrap();
    link(&[&[10], &[11]]);
}
