//! Times collectives, dispatch and combine between ranks on this host: `bench [RANKS]`.

use std::net::{Ipv4Addr, SocketAddr};
use std::{env, thread};

use pyrosome_comm::bench::{self, Row, Settings};
use pyrosome_comm::{ClusterKey, Error, Group, GroupConfig, Listener, Transport};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ranks = env::args().nth(1).map_or(Ok(2), |text| text.parse())?;
    let transports = Transport::from_env()?.map_or(vec![Transport::Shm, Transport::Tcp], |only| vec![only]);
    for transport in transports {
        println!("{transport:<30} {:>6} {:>10} {:>10} {:>7} {:>9}", "tokens", "bytes", "µs", "GB/s", "of memcpy");
        for row in measure(ranks, transport)? {
            let tokens = row.tokens.map_or(String::new(), |tokens| tokens.to_string());
            let share = 100.0 * row.gigabytes_per_second / row.memcpy_gigabytes_per_second.max(f64::MIN_POSITIVE);
            let Row { operation, bytes, microseconds, gigabytes_per_second: speed, .. } = row;
            println!("{operation:<30} {tokens:>6} {bytes:>10} {microseconds:>10.1} {speed:>7.2} {share:>8.0}%");
        }
    }
    Ok(())
}

fn measure(ranks: usize, transport: Transport) -> Result<Vec<Row>, Error> {
    let (ip, key) = (Ipv4Addr::LOCALHOST.into(), ClusterKey::generate()?);
    let listeners = (0..ranks).map(|_| Listener::bind(ip)).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = listeners.iter().map(|listener| SocketAddr::new(ip, listener.port())).collect();
    let start = |(rank, listener)| {
        let mut config = GroupConfig::new(rank, addresses.clone(), key.clone(), 1);
        config.transport = Some(transport);
        thread::spawn(move || bench::run(&mut Group::connect(listener, config)?, &Settings::default()))
    };
    let threads: Vec<_> = listeners.into_iter().enumerate().map(start).collect();
    threads.into_iter().try_fold(Vec::new(), |_, thread| thread.join().expect("a rank panicked"))
}
