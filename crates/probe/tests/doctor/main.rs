//! The rules of `doctor`, on hosts that the tests make up.

mod cluster;
mod fixtures;
mod macs;
mod saved;
mod script;

#[test]
fn the_guide_lists_every_code_and_no_other() {
    let guide = include_str!("../../../../docs/rdma.md").split_once("\n## Findings\n").unwrap().1;
    let mut listed: Vec<_> = guide.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    let mut codes: Vec<_> = pyrosome_probe::Code::ALL.iter().map(|code| code.name()).collect();
    listed.sort_unstable();
    codes.sort_unstable();
    assert_eq!(listed, codes);
}
