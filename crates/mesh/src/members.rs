//! Who is in the cluster. A node is up while a chain of live connections leads to it, so one that reaches only some of
//! the others is still a member, and a lost connection needs no further timer.

use crate::report::{Profile, Report};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;
use tokio::time::Instant;

const MAX_MEMBERS: usize = 1024;
const FORGET_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Members {
    pub own: Report,
    others: BTreeMap<String, Report>,
    /// For each other node that is up, the neighbour through which it is nearest.
    first_hops: BTreeMap<String, String>,
    down_since: BTreeMap<String, Instant>,
    /// Nodes that have come up, restarted or changed address since this was last emptied.
    pub(crate) arrivals: BTreeSet<String>,
    /// Grows with every change.
    pub(crate) revision: u64,
}

impl Members {
    pub(crate) fn new(profile: Profile) -> Self {
        let (others, first_hops, down_since, arrivals) = Default::default();
        Self { own: Report::new(profile), others, first_hops, down_since, arrivals, revision: 0 }
    }

    pub fn me(&self) -> &str {
        &self.own.profile.id
    }

    pub fn get(&self, id: &str) -> Option<&Report> {
        if id == self.me() { Some(&self.own) } else { self.others.get(id) }
    }

    pub fn name(&self, id: &str) -> String {
        self.get(id).map_or(id, |report| &report.profile.name).to_owned()
    }

    pub fn is_up(&self, id: &str) -> bool {
        id == self.me() || self.first_hops.contains_key(id)
    }

    pub(crate) fn first_hop(&self, id: &str) -> Option<&String> {
        self.first_hops.get(id)
    }

    /// Up or down.
    pub fn others(&self) -> impl Iterator<Item = &Report> {
        self.others.values()
    }

    /// This node included.
    pub fn up(&self) -> impl Iterator<Item = &Report> {
        self.others().filter(|report| self.is_up(&report.profile.id)).chain([&self.own])
    }

    /// The nodes that are up and will stay.
    pub fn staying(&self) -> impl Iterator<Item = &Report> {
        self.up().filter(|report| !report.leaving)
    }

    pub fn up_ids(&self) -> Vec<String> {
        self.up().map(|report| report.profile.id.clone()).collect()
    }

    pub fn staying_ids(&self) -> BTreeSet<String> {
        self.staying().map(|report| report.profile.id.clone()).collect()
    }

    /// The id of the node with this name or id. One that is up wins over one that is down.
    pub fn named(&self, name: &str) -> Result<String, String> {
        let name = name.trim();
        let is_named = |report: &&Report| report.profile.id == name || report.profile.name.eq_ignore_ascii_case(name);
        if self.up().filter(is_named).count() > 1 {
            return Err(format!("several nodes are named {name:?}, so give an id"));
        }
        let found = self.up().chain(self.others()).find(is_named);
        found.map(|report| report.profile.id.clone()).ok_or_else(|| format!("no node is named {name:?}"))
    }

    /// Takes in another node's report. `connected` is the incarnation of that node with which this one has a
    /// connection: if two nodes claim one id, that is the one it keeps to. Says whether the graph has changed.
    pub(crate) fn hear(&mut self, report: Report, connected: Option<u64>) -> bool {
        let Profile { id, incarnation, .. } = &report.profile;
        let known = self.others.get(id);
        let restarted = known.is_none_or(|known| known.profile.incarnation != *incarnation);
        let wanted = match (known, connected) {
            (_, Some(connected)) if restarted => connected == *incarnation,
            (Some(known), _) => known.version() < report.version(),
            (None, _) => self.others.len() < MAX_MEMBERS,
        };
        if !wanted || id == self.me() {
            return false;
        }
        if restarted || known.is_some_and(|known| known.addresses != report.addresses) {
            self.arrivals.insert(id.clone());
        }
        let is_rewired = self.arrivals.contains(id) || known.is_some_and(|known| known.neighbours != report.neighbours);
        self.others.insert(id.clone(), report);
        self.revision += 1;
        is_rewired
    }

    /// This node's report, to change it.
    pub(crate) fn revise(&mut self) -> &mut Report {
        self.revision += 1;
        self.own.sequence += 1;
        &mut self.own
    }

    /// Works out who is up, given this node's neighbours.
    pub(crate) fn trace(&mut self, neighbours: &BTreeSet<String>, now: Instant) {
        let mut first_hops = BTreeMap::new();
        let mut frontier: VecDeque<_> = neighbours.iter().map(|neighbour| (neighbour, neighbour)).collect();
        while let Some((id, first_hop)) = frontier.pop_front() {
            if let Some(report) = self.others.get(id).filter(|_| !first_hops.contains_key(id)) {
                first_hops.insert(id.clone(), first_hop.clone());
                frontier.extend(report.neighbours.difference(neighbours).map(|next| (next, first_hop)));
            }
        }
        for (id, Report { profile, .. }) in &self.others {
            match (self.first_hops.contains_key(id), first_hops.contains_key(id)) {
                (false, true) => {
                    tracing::info!("node {} is up", profile.name);
                    self.down_since.remove(id);
                    self.arrivals.insert(id.clone());
                }
                (was_up, false) => {
                    if was_up {
                        tracing::warn!("node {} is down", profile.name);
                    }
                    self.down_since.entry(id.clone()).or_insert(now);
                }
                (true, true) => {}
            }
        }
        for (id, _) in self.down_since.extract_if(.., |_, since| now.duration_since(*since) > FORGET_AFTER) {
            self.others.remove(&id);
        }
        self.revision += u64::from(first_hops != self.first_hops);
        self.first_hops = first_hops;
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn report(id: &str, incarnation: u64, neighbours: &[&str]) -> Report {
        let ([id, name, host, network], listen) = ([id; 4].map(str::to_owned), "0.0.0.0:1".parse().unwrap());
        let profile = Profile { id, incarnation, name, host, listen, network, has_rdma: false };
        Report { neighbours: ids(neighbours), ..Report::new(profile) }
    }

    fn ids(ids: &[&str]) -> BTreeSet<String> {
        ids.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_chain_is_up_until_it_is_cut_whatever_its_far_end_last_said() {
        let mut members = Members::new(report("a", 1, &[]).profile);
        for report in [report("b", 1, &["a", "c"]), report("c", 1, &["b", "d"]), report("d", 1, &["c"])] {
            members.hear(report, None);
        }
        let start = Instant::now();
        members.trace(&ids(&["b"]), start);
        assert_eq!(members.first_hop("d").unwrap(), "b");

        members.hear(Report { sequence: 1, ..report("b", 1, &["a"]) }, None);
        members.hear(report("b", 1, &["a", "c"]), None);
        members.trace(&ids(&["b"]), start);
        assert_eq!(["a", "b", "c", "d"].map(|id| members.is_up(id)), [true, true, false, false]);
        members.trace(&ids(&["b"]), start + 2 * FORGET_AFTER);
        assert_eq!(members.others().count(), 1);
    }

    #[test]
    fn of_two_nodes_with_one_id_the_connected_one_counts() {
        let mut members = Members::new(report("a", 1, &[]).profile);
        for (incarnation, connected, expected) in [(7, None, 7), (5, None, 7), (5, Some(5), 5), (7, Some(5), 5)] {
            members.hear(report("b", incarnation, &[]), connected);
            assert_eq!(members.get("b").unwrap().profile.incarnation, expected);
        }
    }
}
