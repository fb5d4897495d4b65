//! Measures a link between two ranks of this process, as nodes do between themselves.

use crate::Result;
use pyrosome_comm::{ClusterKey, Group, GroupConfig, Listener, Transport};
use pyrosome_planner::{Link, LinkKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

/// The bytes of a message, and how often it goes there and back.
const SMALL: (usize, usize) = (16, 500);
const LARGE: (usize, usize) = (1 << 20, 10);

pub fn measure(transport: Transport) -> Result<Link> {
    let key = ClusterKey::generate()?;
    let [first, second] = [Listener::bind(Ipv4Addr::LOCALHOST.into())?, Listener::bind(Ipv4Addr::LOCALHOST.into())?];
    let addresses = [&first, &second].map(|listener| SocketAddr::from((Ipv4Addr::LOCALHOST, listener.port())));
    let play = |rank: usize, listener: Listener| -> Result<[f64; 2]> {
        let mut config = GroupConfig::new(rank, addresses.to_vec(), key.clone(), 1);
        config.transport = Some(transport);
        let mut group = Group::connect(listener, config)?;
        let mut one_way = |(bytes, rounds): (usize, usize)| -> Result<f64> {
            let (mut message, mut times) = (vec![0; bytes], Vec::new());
            for _ in 0..rounds {
                let start = Instant::now();
                for sender in [0, 1] {
                    if sender == rank {
                        group.send(1 - rank, 1, &message)?
                    } else {
                        group.receive_into(sender, 1, &mut message)?
                    }
                }
                times.push(start.elapsed());
            }
            times.sort();
            Ok(times[rounds / 2].as_secs_f64() / 2.0)
        };
        Ok([one_way(SMALL)?, one_way(LARGE)?])
    };
    let [latency_s, large_s] = std::thread::scope(|scope| {
        scope.spawn(|| play(1, second));
        play(0, first)
    })?;
    let kind = if transport == Transport::Shm { LinkKind::Shm } else { LinkKind::Tcp };
    Ok(Link { between: [0, 1], kind, latency_s, bytes_per_s: LARGE.0 as f64 / large_s })
}
