//! Flooding reports and records over a path. A message goes out on each change, and an empty one is the heartbeat.

use crate::Node;
use crate::ledger::{Record, Version};
use crate::report::Report;
use crate::state::State;
use crate::wire::Channel;
use pyrosome_engine::runner::HEARTBEAT;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use tokio::time::{Instant, timeout_at};

/// Reports and records travel together, so that nobody learns of an instance before learning that its owner is up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Gossip {
    pub reports: Vec<Report>,
    pub records: Vec<Record>,
}

impl Gossip {
    fn is_empty(&self) -> bool {
        self.reports.is_empty() && self.records.is_empty()
    }
}

/// What has been sent over one path.
#[derive(Default)]
pub(super) struct Told {
    reports: BTreeMap<String, (u64, u64)>,
    records: BTreeMap<String, Version>,
    ledger_revision: u64,
}

impl Told {
    pub fn news(&mut self, state: &State, peer: &str) -> Gossip {
        let mut is_news = |report: &&Report| {
            let id = &report.profile.id;
            let hears_it_directly = id == peer || (id != state.members.me() && report.neighbours.contains(peer));
            !hears_it_directly && self.reports.insert(id.clone(), report.version()) != Some(report.version())
        };
        let reports = state.members.up().filter(&mut is_news).cloned().collect();
        self.reports.retain(|id, _| state.members.get(id).is_some());
        let mut records = Vec::new();
        if self.ledger_revision != state.ledger.revision {
            records = state.ledger.newer_than(&self.records);
            (self.records, self.ledger_revision) = (state.ledger.versions(), state.ledger.revision);
        }
        Gossip { reports, records }
    }
}

impl State {
    pub(crate) fn take_in(&mut self, gossip: Gossip) {
        for report in gossip.reports {
            let connected = self.mesh.paths_to(&report.profile.id).next().map(|path| path.peer.incarnation);
            self.members.hear(report, connected);
        }
        gossip.records.into_iter().for_each(|record| self.ledger.merge(record));
    }
}

impl Node {
    /// Gives the error that ends it.
    pub(super) async fn gossip(
        &self,
        Channel { reader, writer }: &mut Channel,
        mut told: Told,
        peer: &str,
    ) -> io::Error {
        let speak = async {
            let (mut changes, mut next_beat) = (self.changes(), Instant::now());
            loop {
                let news = self.peek(|state| told.news(state, peer));
                if !news.is_empty() || Instant::now() >= next_beat {
                    writer.send(&news).await?;
                    next_beat = Instant::now() + HEARTBEAT;
                }
                let _ = timeout_at(next_beat, changes.changed()).await;
            }
        };
        let listen = async {
            loop {
                let news: Gossip = reader.receive().await?;
                if !news.is_empty() {
                    self.update(|state| state.take_in(news));
                }
            }
        };
        let Err(error): io::Result<Infallible> = tokio::select! {
            ending = speak => ending,
            ending = listen => ending,
        };
        error
    }
}
