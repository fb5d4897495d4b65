//! Flooding reports and the replica's changes over a path. A message goes out on each change, and an empty one is the
//! heartbeat.

use crate::mesh::Mesh;
use crate::report::Report;
use crate::wire::{HEARTBEAT, Reader, Writer};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Weak;
use tokio::time::{Instant, timeout_at};

/// The two travel together, so that nobody learns of a change before learning that its author is up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Gossip {
    pub reports: Vec<Report>,
    pub changes: Vec<u8>,
}

/// What has been sent over one path.
#[derive(Default)]
pub(crate) struct Sent {
    reports: BTreeMap<String, (u64, u64)>,
    revision: u64,
}

impl Mesh {
    pub(crate) fn news(&self, sent: &mut Sent, peer: &str) -> Gossip {
        let replica = self.replica.get().and_then(Weak::upgrade);
        let changes = replica.map(|replica| replica.changes_since(&mut sent.revision)).unwrap_or_default();
        let members = self.members();
        // Every path runs this at every change, so the test that nearly all reports fail comes first.
        let relayed = members.others().filter(|report| !report.neighbours.contains(peer) && report.profile.id != peer);
        let due = relayed.filter(|report| members.is_up(&report.profile.id)).chain([&members.own]);
        let is_news = |one: &&Report| sent.reports.insert(one.profile.id.clone(), one.version()) != Some(one.version());
        let reports = due.filter(is_news).cloned().collect();
        sent.reports.retain(|id, _| members.get(id).is_some());
        Gossip { reports, changes }
    }

    pub(crate) fn merge(&self, changes: &[u8]) {
        if let Some(replica) = self.replica.get().filter(|_| !changes.is_empty()).and_then(Weak::upgrade) {
            replica.merge(changes);
        }
    }

    pub(crate) async fn speak(&self, mut writer: Writer<Gossip>, mut sent: Sent, peer: &str) -> io::Result<Infallible> {
        let (mut changes, mut next_beat) = (self.changes(), Instant::now());
        loop {
            let news = self.news(&mut sent, peer);
            if !news.reports.is_empty() || !news.changes.is_empty() || Instant::now() >= next_beat {
                writer.send(&news).await?;
                next_beat = Instant::now() + HEARTBEAT;
            }
            let _ = timeout_at(next_beat, changes.changed()).await;
        }
    }

    pub(crate) async fn listen(&self, mut reader: Reader<Gossip>) -> io::Result<Infallible> {
        loop {
            let Gossip { reports, changes } = reader.receive().await?;
            self.hear(reports);
            self.merge(&changes);
        }
    }
}
