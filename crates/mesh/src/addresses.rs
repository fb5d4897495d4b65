//! Every address that this node knows of: when to dial it, and why it cannot be joined.

use crate::members::Members;
use crate::path::Target;
use crate::report::{Profile, Report};
use crate::targets::Interfaces;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tokio::time::Instant;

/// The wait doubles from the first to the longest. A `--peer` is always retried within a second.
pub(crate) const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
const LONGEST_SEED_WAIT: Duration = Duration::from_secs(1);
/// How long a refused caller stays listed after its last try.
const REFUSAL_MEMORY: Duration = Duration::from_secs(15);
/// The most strangers that are remembered, whether they called or announced themselves.
pub(crate) const MAX_STRANGERS: usize = 256;

pub(crate) struct Announcement {
    pub id: String,
    pub incarnation: u64,
    pub name: String,
    pub addresses: Vec<SocketAddr>,
    /// Why there is no point in dialing it.
    pub mismatch: Option<String>,
}

#[derive(Default)]
pub(crate) struct Dial {
    /// Being dialed, or connected.
    active: bool,
    failures: u32,
    ended: Option<Instant>,
    /// The id of the node that has answered, or why the last try failed or the last connection ended.
    outcome: Option<Result<String, String>>,
}

impl Dial {
    pub fn hasten(&mut self) {
        (self.failures, self.ended) = (0, None);
    }

    pub fn connected(&mut self, node: String) {
        *self = Self { active: true, outcome: Some(Ok(node)), ..Self::default() };
    }

    pub fn end(&mut self, outcome: Result<String, String>) {
        let failures = self.failures.saturating_add(1);
        *self = Self { active: false, failures, ended: Some(Instant::now()), outcome: Some(outcome) };
    }

    /// Marks it as active if it is due.
    fn begin(&mut self, is_seed: bool) -> bool {
        let longest = if is_seed { LONGEST_SEED_WAIT } else { LONGEST_WAIT };
        let wait = longest.min(FIRST_WAIT * (1 << self.failures.saturating_sub(1).min(8)));
        self.ended.is_none_or(|ended| ended.elapsed() >= wait) && !std::mem::replace(&mut self.active, true)
    }
}

#[derive(Default)]
pub(crate) struct Addresses {
    pub interfaces: Interfaces,
    /// When those last changed.
    pub recabled: Option<Instant>,
    pub dials: BTreeMap<Target, Dial>,
    /// What each `--peer` resolves to.
    pub seeds: BTreeMap<String, Result<Vec<SocketAddr>, String>>,
    /// By service name.
    pub announced: BTreeMap<String, Announcement>,
    /// Why a caller was turned away, and when.
    refusals: BTreeMap<IpAddr, (String, Instant)>,
}

impl Addresses {
    pub fn refuse(&mut self, caller: IpAddr, cause: String) {
        self.refusals.retain(|_, (_, time)| time.elapsed() < REFUSAL_MEMORY);
        if self.refusals.len() < MAX_STRANGERS || self.refusals.contains_key(&caller) {
            self.refusals.insert(caller, (cause, Instant::now()));
        }
    }

    /// An address and its error, once all these targets have failed to lead to `node`, or to any if that is `None`.
    fn failure(&self, targets: &[Target], node: Option<&str>) -> Option<(SocketAddr, String)> {
        let failure = |target: &Target| match self.dials.get(target)?.outcome.as_ref()? {
            Ok(found) => (node? != found).then(|| (target.address, "another node answers there".to_owned())),
            Err(error) => Some((target.address, error.clone())),
        };
        targets.iter().map(failure).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// Why this node cannot dial a member, once that is certain.
    pub fn cannot_dial(&self, member: &Report, own: &Profile) -> Option<String> {
        let targets = self.interfaces.member_targets(member, own);
        if targets.is_empty() {
            return Some("it has no address that this node may dial; check --listen on both".to_owned());
        }
        self.failure(&targets, Some(&member.profile.id)).map(|(address, error)| format!("{address}: {error}"))
    }

    /// Forgets the failures of a member that has just come up.
    pub fn welcome(&mut self, member: &Report, own: &Profile) {
        for target in self.interfaces.member_targets(member, own) {
            if let Some(dial) = self.dials.get_mut(&target) {
                dial.hasten();
                dial.outcome.take_if(|outcome| outcome.is_err());
            }
        }
    }

    /// Marks the targets that are due as active, and gives each with whether the user named it.
    pub fn take_due(&mut self, members: &Members) -> Vec<(Target, bool)> {
        let (own, interfaces) = (&members.own.profile, &self.interfaces);
        // A member's own report says more than its announcement, unless this is a second node with its id.
        let is_stranger = |Announcement { id, incarnation, mismatch, .. }: &&Announcement| {
            let is_member = members.get(id).is_some_and(|member| member.profile.incarnation == *incarnation);
            mismatch.is_none() && !(is_member && members.is_up(id))
        };
        let strangers = self.announced.values().filter(is_stranger);
        let learned = strangers.flat_map(|stranger| interfaces.announced_targets(&stranger.addresses, own));
        let learned = learned.chain(members.others().flat_map(|member| interfaces.member_targets(member, own)));
        let seeds = self.seeds.values().flatten().flat_map(|addresses| interfaces.seed_targets(addresses));
        let wanted: BTreeMap<_, _> =
            learned.map(|target| (target, false)).chain(seeds.map(|target| (target, true))).collect();
        self.dials.retain(|target, dial| dial.active || wanted.contains_key(target));
        wanted.into_iter().filter(|&(target, is_seed)| self.dials.entry(target).or_default().begin(is_seed)).collect()
    }

    /// The addresses that cannot be joined, and why.
    pub fn problems(&self, members: &Members) -> Vec<(String, String)> {
        let seeds = self.seeds.iter().filter_map(|(seed, resolved)| match resolved {
            Ok(addresses) => Some((seed.clone(), self.failure(&self.interfaces.seed_targets(addresses), None)?.1)),
            Err(error) => Some((seed.clone(), error.clone())),
        });
        let announced = self.announced.values().filter_map(|Announcement { id, name, addresses, mismatch, .. }| {
            let (address, error) = match mismatch {
                Some(mismatch) => (*addresses.first()?, mismatch.clone()),
                None if members.get(id).is_some() => return None,
                None => self.failure(&self.interfaces.announced_targets(addresses, &members.own.profile), None)?,
            };
            Some((format!("{name} at {address}"), error))
        });
        let refusals = self.refusals.iter().filter(|(_, (_, time))| time.elapsed() < REFUSAL_MEMORY);
        seeds.chain(announced).chain(refusals.map(|(caller, (error, _))| (caller.to_string(), error.clone()))).collect()
    }
}
