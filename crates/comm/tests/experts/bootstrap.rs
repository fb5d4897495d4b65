//! Groups connected through an all-gather. What depends on the environment is in `containers.rs`.

use std::time::Duration;

use pyrosome_comm::ep::Layout;
use pyrosome_comm::{Bootstrap, Error, Group, Transport};

use crate::common::moe::Layer;
use crate::common::{PATIENCE, run_with, transports};

fn connect(outer: &mut Group, adjust: impl Fn(&mut Bootstrap)) -> Result<Group, Error> {
    let mut bootstrap = Bootstrap::new(outer.rank(), outer.size());
    bootstrap.connect_timeout = PATIENCE;
    adjust(&mut bootstrap);
    bootstrap.connect(|bytes| outer.all().all_gather(bytes).map_err(|error| error.to_string()))
}

#[test]
fn an_all_gather_is_enough_and_the_transport_is_reported() {
    for (size, transport) in
        [1, 3].into_iter().flat_map(|size| transports().into_iter().map(move |transport| (size, transport)))
    {
        run_with(
            size,
            |_| {},
            |mut outer| {
                let mut group = connect(&mut outer, |bootstrap| bootstrap.transport = Some(transport)).unwrap();
                assert_eq!(Vec::from_iter(group.links().iter().map(|link| link.transport)), vec![transport; size - 1]);
                Layer::new(&vec![4; size], Layout::Tokens).verify(&mut group, &[]);
            },
        );
    }
}

#[test]
fn one_ranks_bad_setting_is_an_error_on_all() {
    run_with(
        3,
        |_| {},
        |mut outer| {
            let timeout = |rank| if rank == 1 { Duration::ZERO } else { PATIENCE };
            let error =
                connect(&mut outer, |bootstrap| bootstrap.timeout = timeout(bootstrap.rank)).unwrap_err().to_string();
            assert!(
                error.contains(if outer.rank() == 1 { "timeout is zero" } else { "at rank 1, timeout is zero" }),
                "{error}"
            );
        },
    );
}

#[test]
fn a_faulty_all_gather_is_an_error() {
    for outcome in [Err("it broke".into()), Ok(vec![]), Ok(vec![vec![9; 3]; 2])] {
        assert!(matches!(Bootstrap::new(0, 2).connect(|_| outcome.clone()), Err(Error::Bootstrap { .. })));
    }
    assert_eq!(" TCP\n".parse::<Transport>().unwrap(), Transport::Tcp);
}

#[test]
fn the_key_of_the_links_never_passes_through_the_all_gather() {
    run_with(
        3,
        |_| {},
        |mut outer| {
            let (mut bootstrap, mut overheard) = (Bootstrap::new(outer.rank(), 3), Vec::new());
            (bootstrap.connect_timeout, bootstrap.masking) = (PATIENCE, true);
            let connected = bootstrap.connect(|bytes| {
                let parts = outer.all().all_gather(bytes).unwrap();
                overheard.extend(parts.concat());
                Ok(parts)
            });
            let mut group = connected.unwrap();
            if group.rank() != 2 {
                group.set_masked(2, true).unwrap();
                // It holds the key's 32 bytes.
                let invitation = group.invite(2).unwrap();
                assert!(!invitation.bytes().windows(32).any(|secret| overheard.windows(32).any(|seen| seen == secret)));
            }
            outer.all().barrier().unwrap();
        },
    );
}
