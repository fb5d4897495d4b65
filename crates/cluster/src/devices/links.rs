//! When each path is measured, and when a new figure replaces the one that stands.

use super::hardware::is_busy;
use super::instruments::{Instruments, PathRates, Rate};
use pyrosome_comm::Transport;
use pyrosome_mesh::{Mesh, Path, Quality, lock, section, spawn};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;

const MEASURE_AGAIN: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(1);
const RETRY_FAILED: Duration = Duration::from_secs(10);
/// The other node is being measured by a third.
const RETRY_TAKEN: Duration = Duration::from_millis(50);
/// A figure stands until another differs by this factor, so that noise does not move shards.
const SIGNIFICANT: f64 = 1.5;
/// Other work makes a link look slower but never faster, so bad news must come this often in a row.
const CONFIRMATIONS: u8 = 3;
const MAX_STORED: usize = 1024;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub to: String,
    pub address: SocketAddr,
    pub interface: Option<String>,
    /// How long TCP took to connect.
    pub handshake_s: f64,
    /// One for each transport that works. Empty until the path is measured.
    pub rates: Vec<Rate>,
    /// Why RDMA is not among them.
    pub no_rdma: Option<String>,
}

// The paths that a node has dialed, the best first.
section!(pub(crate) struct Links(Vec<Link>));

impl Links {
    /// The one that ranks take.
    pub fn best_to(&self, node: &str) -> Option<&Link> {
        self.0.iter().find(|link| link.to == node)
    }

    pub fn rates_to(&self, node: &str) -> &[Rate] {
        self.best_to(node).map_or(&[], |link| &link.rates)
    }
}

#[derive(Default)]
struct Watch {
    due: Option<Instant>,
    doubts: u8,
    error: Option<String>,
    no_rdma: Option<String>,
}

/// By `LinkMonitor::key`.
pub(crate) type RatesByPath = BTreeMap<String, Vec<Rate>>;

#[derive(Default)]
struct Table {
    rates: RatesByPath,
    watches: BTreeMap<String, Watch>,
}

/// Whether `new` beats `old` by much in latency or in bandwidth.
fn is_much_better(new: &[Rate], old: &[Rate]) -> bool {
    new.iter().any(|new| {
        old.iter().find(|old| old.kind == new.kind).is_none_or(|old| {
            let wider = new.bytes_per_s.is_some_and(|new| old.bytes_per_s.is_none_or(|old| new > SIGNIFICANT * old));
            wider || SIGNIFICANT * new.latency_s < old.latency_s
        })
    })
}

impl Table {
    fn note(&mut self, key: &str, result: Result<PathRates, String>) {
        let (now, (new, no_rdma)) = (Instant::now(), result.clone().unwrap_or_default());
        let watch = self.watches.entry(key.to_owned()).or_default();
        let standing = self.rates.get(key).map_or(&[][..], Vec::as_slice);
        let is_worse = is_much_better(standing, &new);
        watch.doubts = if is_worse { watch.doubts + 1 } else { 0 };
        // A guess from a gentle test is no match for a full one.
        let is_guess = standing.iter().any(|rate| rate.bytes_per_s.is_none()) && result.is_ok();
        // Noise does not break RDMA, and a plan that counted on it would be slow or refused.
        let lost_rdma = no_rdma.is_some() && standing.iter().any(|rate| rate.kind == Transport::Rdma);
        if is_worse && watch.doubts < CONFIRMATIONS && !is_guess && !lost_rdma {
            watch.due = Some(now + RETRY);
            return;
        }
        let is_partial = new.iter().any(|rate| rate.bytes_per_s.is_none());
        let wait = result.as_ref().map_or(RETRY_FAILED, |_| if is_partial { RETRY } else { MEASURE_AGAIN });
        *watch = Watch { due: Some(now + wait), doubts: 0, error: result.err(), no_rdma };
        if is_worse || is_much_better(&new, standing) {
            self.rates.insert(key.to_owned(), new);
        }
        if self.rates.len() > MAX_STORED {
            self.rates.retain(|key, _| self.watches.contains_key(key));
        }
    }
}

pub(crate) struct LinkMonitor {
    mesh: Arc<Mesh>,
    instruments: Arc<dyn Instruments>,
    table: Mutex<Table>,
}

impl LinkMonitor {
    /// With the `rates` of its last run, so that a restarted cluster plans as it did before.
    pub fn start(mesh: Arc<Mesh>, instruments: Arc<dyn Instruments>, mut rates: RatesByPath) -> Arc<Self> {
        let is_sound = |value: f64| value.is_normal() && value > 0.0;
        rates.retain(|_, rates| rates.iter().all(|rate| is_sound(rate.latency_s) && is_sound(rate.bandwidth())));
        let monitor = Arc::new(Self { mesh, instruments, table: Mutex::new(Table { rates, ..Table::default() }) });
        spawn(monitor.clone().keep_measuring());
        let (publisher, mut changes) = (monitor.clone(), monitor.mesh.path_changes());
        spawn(async move {
            while changes.changed().await.is_ok() {
                publisher.publish();
            }
        });
        monitor
    }

    pub fn rates(&self) -> RatesByPath {
        lock(&self.table).rates.clone()
    }

    /// Has every path measured again soon, since an instance has failed.
    pub fn doubt(&self) {
        lock(&self.table).watches.values_mut().for_each(|watch| watch.due = watch.due.min(Some(Instant::now())));
    }

    /// Without RDMA all paths within one host are alike, so one measurement serves for them.
    fn key(&self, path: &Path) -> String {
        if path.peer.network == self.mesh.profile.network && !path.peer.has_rdma {
            return "this host".to_owned();
        }
        format!("{} {} {}", path.peer.id, path.address.ip(), path.interface.as_ref().map_or("", |one| &one.name))
    }

    fn publish(&self) {
        let (table, mut links) = (lock(&self.table), Vec::new());
        for path in self.mesh.paths() {
            let Some((_, handshake)) = path.dialed else { continue };
            let key = self.key(&path);
            let (rates, watch) = (table.rates.get(&key).cloned().unwrap_or_default(), table.watches.get(&key));
            let over = |kind| rates.iter().find(|rate| rate.kind == kind);
            let fix = "let a firewall allow the program, and not just one port";
            let fault =
                watch.and_then(|watch| Some(format!("its ranks cannot be reached ({}); {fix}", watch.error.as_ref()?)));
            let (message_s, bytes_per_s) =
                (rates.first().map(Rate::message_s), over(Transport::Tcp).map_or(0.0, Rate::bandwidth));
            self.mesh.set_quality(&path, Quality { message_s, bytes_per_s, fault });
            let no_rdma = watch.and_then(|watch| watch.no_rdma.clone()).filter(|_| over(Transport::Rdma).is_none());
            let (to, interface) = (path.peer.id.clone(), path.interface.as_ref().map(|one| one.name.clone()));
            let link =
                Link { to, address: path.address, interface, handshake_s: handshake.as_secs_f64(), rates, no_rdma };
            links.push((path.rank(), link));
        }
        links.sort_by_key(|(rank, _)| *rank);
        self.mesh.publish(Links(links.into_iter().map(|(_, link)| link).collect()));
    }

    /// The path to measure next, and whether to be gentle. Only a path with no figures at all is measured under load.
    fn next_probe(&self) -> Option<(Arc<Path>, bool)> {
        let (mut table, members) = (lock(&self.table), self.mesh.members());
        let dialed = self.mesh.paths().into_iter().filter(|path| path.dialed.is_some());
        let dialed: Vec<_> = dialed.map(|path| (self.key(&path), path)).collect();
        // A path that comes back is measured afresh.
        table.watches.retain(|key, _| dialed.iter().any(|(other, _)| other == key));
        let due = dialed.into_iter().filter_map(|(key, path)| {
            let due = table.watches.get(&key).and_then(|watch| watch.due);
            (due <= Some(Instant::now())).then_some(())?;
            let is_known = table.rates.get(&key).is_some_and(|rates| !rates.is_empty());
            let gentle = is_busy(&members, members.me()) || is_busy(&members, &path.peer.id);
            (!gentle || !is_known).then_some(((is_known, due), path, gentle))
        });
        due.min_by_key(|&(urgency, ..)| urgency).map(|(_, path, gentle)| (path, gentle))
    }

    async fn keep_measuring(self: Arc<Self>) {
        let mut changes = self.mesh.path_changes();
        loop {
            if self.next_probe().is_none() {
                let _ = tokio::time::timeout(RETRY, changes.changed()).await;
                continue;
            }
            let turn = self.instruments.turn().await;
            // An instance may have become busy during the wait.
            let Some((path, gentle)) = self.next_probe() else { continue };
            let result = tokio::select! {
                biased;
                _ = path.ending.wait() => None,
                result = self.instruments.probe(&path, gentle) => result.transpose(),
            };
            drop(turn);
            let Some(result) = result else {
                lock(&self.table).watches.entry(self.key(&path)).or_default().due = Some(Instant::now());
                tokio::time::sleep(RETRY_TAKEN).await;
                continue;
            };
            lock(&self.table).note(&self.key(&path), result);
            self.publish();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_changes_nothing_good_news_counts_at_once_and_bad_news_when_it_lasts() {
        let mut links = Table::default();
        let mut after = |latency_s: Option<f64>| {
            let rate = |latency_s| (vec![Rate { kind: Transport::Tcp, latency_s, bytes_per_s: Some(1e9) }], None);
            links.note("path", latency_s.map(rate).ok_or_else(String::new));
            links.rates["path"].first().map(|rate| rate.latency_s)
        };
        let seen =
            [10.0, 12.0, 8.0, 50.0, 50.0, 10.0, 50.0, 50.0, 50.0, 5.0].map(|latency| after(Some(latency)).unwrap());
        assert_eq!(seen, [10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 50.0, 5.0]);
        assert_eq!([after(None), after(None), after(None), after(Some(7.0))], [Some(5.0), Some(5.0), None, Some(7.0)]);
    }
}
