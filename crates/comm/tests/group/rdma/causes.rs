//! Reasons for no RDMA that are the same on RC and UC.

use pyrosome_comm::rdma_survey;

use super::{expect_no_rdma, is_child, passes_behind, with_memlock};

#[test]
#[ignore = "needs Soft-RoCE"]
fn hidden_device_nodes_are_named() {
    if !is_child() {
        let hide = r#"mount -t tmpfs - /dev/infiniband && exec "$@""#;
        return passes_behind(&["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", hide, "sh"]);
    }
    assert!(rdma_survey().devices.is_empty());
    expect_no_rdma(&[&[0], &[1]], "on a, /dev/infiniband is missing; pass it into the container");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_tiny_memlock_limit_is_named() {
    if !is_child() {
        return with_memlock("--memlock=65536");
    }
    assert_eq!(rdma_survey().devices[0].register_errno, Some(libc::ENOMEM));
    expect_no_rdma(&[&[0], &[1]], "raise the memlock limit (ulimit -l)");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn ranks_with_no_cable_between_them_or_no_such_device_say_so() {
    expect_no_rdma(&[&[0], &[3]], "no test message passed between rxe0 (10.77.0.1) and rxe3 (10.77.1.2)");
    expect_no_rdma(&[&[0], &[99]], "on b, no RDMA device is among [rxe99]");
}
