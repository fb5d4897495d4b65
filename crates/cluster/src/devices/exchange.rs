//! The test of one path. It runs over a real group of two ranks, so it measures what an instance would get, and finds
//! a firewall that lets nodes through but not ranks.

use super::instruments::{PathRates, Rate};
use super::rendezvous::Rendezvous;
use crate::error::{Error, call};
use pyrosome_comm::{Group, GroupConfig, Listener, Transport};
use pyrosome_mesh::{Callee, Path, blocking, random};
use serde::{Deserialize, Serialize};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(4);
/// The previous test of the same caller may still be ending.
const TURN_DEADLINE: Duration = Duration::from_millis(300);
const TAG: u16 = 0;
/// A message's length says what it is: a ping is echoed, an empty one ends the test, and any other is only counted.
const PING: [u8; 256] = [0; 256];
const CHUNK_BYTES: usize = 64 << 10;
const PINGS: std::ops::RangeInclusive<usize> = 8..=300;
const PING_TIME: Duration = Duration::from_millis(30);
/// Bursts double until one takes this long beyond a few round trips.
const BURST_TIME: Duration = Duration::from_millis(25);
const MOST_CHUNKS: usize = 128;

/// Gives the port of the callee's rank, or `None` if it is being measured already.
#[derive(Serialize, Deserialize)]
pub(super) struct Probe {
    epoch: u64,
    transport: Transport,
    caller: String,
}
call!(Probe => Option<u16>);

impl Rendezvous {
    /// Only a failure of TCP is an error.
    pub(super) async fn measure_path(&self, path: &Path, gentle: bool) -> Result<Option<PathRates>, String> {
        let Some(tcp) = self.probe(path, Transport::Tcp, gentle).await? else { return Ok(None) };
        let (mut rates, mut no_rdma) = (Vec::new(), None);
        let shares_memory = path.peer.network == self.mesh.profile.network;
        for transport in shares_memory.then_some(Transport::Shm).into_iter().chain([Transport::Rdma]) {
            match self.probe(path, transport, gentle).await {
                Ok(Some(rate)) => rates.push(rate),
                Ok(None) => return Ok(None),
                Err(cause) => no_rdma = (transport == Transport::Rdma).then_some(cause),
            }
        }
        rates.push(tcp);
        Ok(Some((rates, no_rdma)))
    }

    fn probe_config(&self, probe: Probe, rank: usize, callee: &str, address: SocketAddr) -> GroupConfig {
        let mut config = GroupConfig::new(rank, vec![address; 2], self.key.clone(), probe.epoch);
        (config.transport, config.names) = (Some(probe.transport), vec![callee.to_owned(), probe.caller]);
        // Finding the right pair of RDMA devices takes several tries.
        config.connect_timeout = if probe.transport == Transport::Rdma { 3 * DEADLINE } else { DEADLINE };
        config.timeout = DEADLINE;
        config
    }

    async fn probe(&self, path: &Path, transport: Transport, gentle: bool) -> Result<Option<Rate>, String> {
        let probe = Probe { epoch: random(), transport, caller: self.mesh.profile.name.clone() };
        let ask = async { self.mesh.call_over(Some(path), &path.peer.id, &probe).await?.reply().await };
        let Some(port) = ask.await.map_err(|error: Error| error.to_string())? else { return Ok(None) };
        let mut config = self.probe_config(probe, 1, &path.peer.name, SocketAddr::new(path.address.ip(), port));
        config.interfaces = vec![path.dialed.and_then(|(target, _)| target.interface)];
        let ip = self.mesh.profile.listen.ip();
        let test = move || measure(&mut Group::connect(Listener::bind(ip)?, config)?, transport, gentle);
        blocking(test).await.map(Some).map_err(|error| match error {
            pyrosome_comm::Error::TransportRefused { reason, .. } => reason,
            error => error.to_string(),
        })
    }

    pub(super) async fn answer_probe(self: Arc<Self>, probe: Probe, mut caller: Callee<Probe>) -> io::Result<()> {
        let Ok(_turn) = tokio::time::timeout(TURN_DEADLINE, self.measured.lock()).await else {
            return caller.writer.send(&Some(Ok(None))).await;
        };
        let listener = match self.rank_listener() {
            Ok(listener) => listener,
            Err(error) => return caller.writer.send(&Some(Err(Error::Start(error.to_string())))).await,
        };
        caller.writer.send(&Some(Ok(Some(listener.port())))).await?;
        let config = self.probe_config(probe, 0, &self.mesh.profile.name, self.mesh.profile.listen);
        // The caller sees any failure too.
        blocking(move || echo(&mut Group::connect(listener, config)?)).await.map_err(io::Error::other)
    }
}

fn echo(group: &mut Group) -> Result<(), pyrosome_comm::Error> {
    let start = Instant::now();
    while start.elapsed() < 4 * DEADLINE {
        match group.receive(1, TAG)?.len() {
            0 => break,
            length if length == PING.len() => group.send(1, TAG, &PING)?,
            _ => {}
        }
    }
    Ok(())
}

/// The time to send `chunks` and then a ping, until its echo is back.
fn round_trip(group: &mut Group, chunk: &[u8], chunks: usize) -> Result<Duration, pyrosome_comm::Error> {
    let start = Instant::now();
    (0..chunks).try_for_each(|_| group.send(0, TAG, chunk))?;
    group.send(0, TAG, &PING)?;
    group.receive_into(0, TAG, &mut PING.clone())?;
    Ok(start.elapsed())
}

fn measure(group: &mut Group, kind: Transport, gentle: bool) -> Result<Rate, pyrosome_comm::Error> {
    let (start, mut trips) = (Instant::now(), Vec::new());
    while trips.len() < *PINGS.start() || (!gentle && trips.len() < *PINGS.end() && start.elapsed() < PING_TIME) {
        trips.push(round_trip(group, &[], 0)?);
    }
    trips.sort();
    // Other work only ever adds time, and the very fastest trip is luck.
    let trip = trips[trips.len() / 4];

    let (chunk, mut chunks, mut bytes_per_s) = (vec![0; CHUNK_BYTES], 1, None);
    while !gentle && chunks <= MOST_CHUNKS {
        let mut time = round_trip(group, &chunk, chunks)?;
        if time >= BURST_TIME + 4 * trip || chunks == MOST_CHUNKS {
            time = time.min(round_trip(group, &chunk, chunks)?);
            let seconds = time.saturating_sub(trip).max(time / 2).as_secs_f64();
            bytes_per_s = Some((chunks * CHUNK_BYTES) as f64 / seconds);
            break;
        }
        chunks *= 2;
    }
    group.send(0, TAG, &[])?;
    Ok(Rate { kind, latency_s: trip.as_secs_f64() / 2.0, bytes_per_s })
}
