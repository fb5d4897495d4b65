//! When each path is measured, and when a new figure replaces the one that stands.

use crate::Node;
use crate::mesh::Path;
use crate::report::{Profile, Rate};
use crate::state::State;
use pyrosome_comm::Transport;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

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

#[derive(Default)]
struct Watch {
    due: Option<Instant>,
    doubts: u8,
    error: Option<String>,
    no_rdma: Option<String>,
}

pub(crate) struct Links {
    /// By `Links::key`. They are stored, so a restarted cluster plans as it did before.
    pub rates: BTreeMap<String, Vec<Rate>>,
    /// Grows with every new figure.
    pub revision: u64,
    watches: BTreeMap<String, Watch>,
    network: String,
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

impl Links {
    pub fn new(own: &Profile, mut rates: BTreeMap<String, Vec<Rate>>) -> Self {
        let is_sound = |value: f64| value.is_normal() && value > 0.0;
        rates.retain(|_, rates| rates.iter().all(|rate| is_sound(rate.latency_s) && is_sound(rate.bandwidth())));
        Self { rates, revision: 0, watches: BTreeMap::new(), network: own.network.clone() }
    }

    /// Without RDMA all paths within one host are alike, so one measurement serves for them.
    fn key(&self, path: &Path) -> String {
        if path.peer.network == self.network && !path.peer.has_rdma {
            return "this host".to_owned();
        }
        format!("{} {} {}", path.peer.id, path.address.ip(), path.interface.as_ref().map_or("", |one| &one.name))
    }

    pub fn rates(&self, path: &Path) -> &[Rate] {
        self.rates.get(&self.key(path)).map_or(&[], Vec::as_slice)
    }

    /// Why ranks cannot use the path.
    pub fn error(&self, path: &Path) -> Option<&String> {
        self.watches.get(&self.key(path))?.error.as_ref()
    }

    pub fn no_rdma(&self, path: &Path) -> Option<&String> {
        let lacks = self.rates(path).iter().all(|rate| rate.kind != Transport::Rdma);
        self.watches.get(&self.key(path))?.no_rdma.as_ref().filter(|_| lacks)
    }

    /// Has every path measured again soon, since an instance has failed.
    pub fn doubt(&mut self) {
        self.watches.values_mut().for_each(|watch| watch.due = watch.due.min(Some(Instant::now())));
    }

    fn note(&mut self, key: &str, result: Result<Vec<Rate>, String>, no_rdma: Option<String>, now: Instant) {
        let watch = self.watches.entry(key.to_owned()).or_default();
        let standing = self.rates.get(key).map_or(&[][..], Vec::as_slice);
        let new = result.as_deref().unwrap_or_default();
        let is_worse = is_much_better(standing, new);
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
        let wait = if result.is_err() {
            RETRY_FAILED
        } else if is_partial {
            RETRY
        } else {
            MEASURE_AGAIN
        };
        *watch = Watch { due: Some(now + wait), doubts: 0, error: result.as_ref().err().cloned(), no_rdma };
        if is_worse || is_much_better(new, standing) {
            self.rates.insert(key.to_owned(), new.to_vec());
            self.revision += 1;
        }
        if self.rates.len() > MAX_STORED {
            self.rates.retain(|key, _| self.watches.contains_key(key));
        }
    }
}

impl State {
    /// The path to measure next, and whether to be gentle. Only a path with no figures at all is measured under load.
    fn next_probe(&mut self) -> Option<(Arc<Path>, bool)> {
        let dialed = || self.mesh.paths.iter().filter(|path| path.dialed.is_some());
        // A path that comes back is measured afresh.
        let keys: Vec<_> = dialed().map(|path| self.links.key(path)).collect();
        self.links.watches.retain(|key, _| keys.contains(key));
        let due = dialed().zip(&keys).filter_map(|(path, key)| {
            let due = self.links.watches.get(key).and_then(|watch| watch.due);
            let is_known = !self.links.rates(path).is_empty();
            let gentle = self.is_busy(self.members.me()) || self.is_busy(&path.peer.id);
            let wanted = due.is_none_or(|due| due <= Instant::now()) && !(gentle && is_known);
            wanted.then_some(((is_known, due), path, gentle))
        });
        due.min_by_key(|&(urgency, ..)| urgency).map(|(_, path, gentle)| (path.clone(), gentle))
    }
}

impl Node {
    pub(crate) async fn keep_links_measured(self) {
        let mut changes = self.changes();
        loop {
            if self.peek(State::next_probe).is_none() {
                let _ = tokio::time::timeout(RETRY, changes.changed()).await;
                continue;
            }
            let turn = self.measuring_turn().await;
            // An instance may have become busy during the wait.
            let Some((path, gentle)) = self.peek(State::next_probe) else { continue };
            let result = tokio::select! {
                result = self.measure_path(&path, gentle) => result.transpose(),
                _ = path.closed() => None,
            };
            drop(turn);
            match result {
                Some(result) => {
                    let no_rdma = result.as_ref().ok().and_then(|(_, no_rdma)| no_rdma.clone());
                    let rates = result.map(|(rates, _)| rates);
                    self.update(|state| state.links.note(&state.links.key(&path), rates, no_rdma, Instant::now()));
                }
                None => {
                    self.peek(|state| {
                        let watch = state.links.watches.entry(state.links.key(&path)).or_default();
                        watch.due = Some(Instant::now());
                    });
                    tokio::time::sleep(RETRY_TAKEN).await;
                }
            }
        }
    }

    /// The transports that work, best first, and why RDMA is not among them. Only a failure of TCP is an error.
    async fn measure_path(&self, path: &Path, gentle: bool) -> Result<Option<(Vec<Rate>, Option<String>)>, String> {
        let Some(tcp) = self.probe(path, Transport::Tcp, gentle).await? else { return Ok(None) };
        let (mut rates, mut no_rdma) = (Vec::new(), None);
        let shares_memory = path.peer.network == self.0.profile.network;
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::report;

    #[test]
    fn noise_changes_nothing_good_news_counts_at_once_and_bad_news_when_it_lasts() {
        let mut links = Links::new(&report("a", 1, &[]).profile, BTreeMap::new());
        let mut after = |latency_s: Option<f64>| {
            let rate = |latency_s| vec![Rate { kind: Transport::Tcp, latency_s, bytes_per_s: Some(1e9) }];
            links.note("path", latency_s.map(rate).ok_or_else(String::new), None, Instant::now());
            links.rates["path"].first().map(|rate| rate.latency_s)
        };
        let seen =
            [10.0, 12.0, 8.0, 50.0, 50.0, 10.0, 50.0, 50.0, 50.0, 5.0].map(|latency| after(Some(latency)).unwrap());
        assert_eq!(seen, [10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 50.0, 5.0]);
        assert_eq!([after(None), after(None), after(None), after(Some(7.0))], [Some(5.0), Some(5.0), None, Some(7.0)]);
    }
}
