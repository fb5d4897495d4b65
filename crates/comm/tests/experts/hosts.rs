//! Several ranks on each of several hosts.

use pyrosome_comm::ep::Layout;

use crate::common::moe::Layer;
use crate::common::{network, run_with, sized};

const HOSTS: [usize; 6] = [0, 0, 0, 1, 1, 1];

#[test]
fn a_token_crosses_the_network_once_per_host_in_each_direction() {
    let layer = Layer { hidden: 4096, top_k: 8, ..Layer::new(&[sized(100, 8); 6], Layout::Tokens) };
    let crossed = run_with(
        6,
        |config| config.hosts = HOSTS.to_vec(),
        |mut group| {
            assert_eq!(group.hosts(), HOSTS);
            layer.verify(&mut group, &[]);
            let remote = group.links().into_iter().filter(|link| link.transport == network());
            remote.map(|link| group.bytes_sent()[link.peer]).sum::<u64>()
        },
    );
    let (mut once_per_host, mut once_per_rank) = (0, 0);
    for (rank, host) in HOSTS.into_iter().enumerate() {
        let counts = layer.placement().count(&layer.batch(rank).experts, layer.top_k).unwrap();
        once_per_host += counts.tokens_per_host(&HOSTS)[1 - host];
        once_per_rank += counts.tokens_per_rank[3 * (1 - host)..][..3].iter().sum::<u32>();
    }
    let rows_each_way = crossed.iter().sum::<u64>() as f64 / layer.row_bytes() as f64 / 2.0;
    // The routing adds a little.
    assert!((1.0..1.02).contains(&(rows_each_way / f64::from(once_per_host))), "{rows_each_way} for {once_per_host}");
    assert!(once_per_rank > 2 * once_per_host);
}

#[test]
fn gateways_keep_up_with_streams_far_longer_than_the_links_hold() {
    run_with(
        6,
        |config| config.hosts = HOSTS.to_vec(),
        |mut group| {
            let tokens = sized([700, 0, 300, 500, 1, 200], [100, 0, 3, 5, 1, 2]);
            Layer { hidden: 7168, ..Layer::new(&tokens, Layout::Tokens) }.verify(&mut group, &[]);
        },
    );
}
