//! The connections between nodes: finding addresses, dialing them, and keeping a path open over every cable.

mod dialer;
mod discovery;
mod gossip;
mod handshake;
mod listener;
mod path;
mod targets;

pub(crate) use discovery::Discovery;
pub(crate) use gossip::Gossip;
pub(crate) use handshake::Tls;
pub(crate) use path::{Path, PathStream};

use crate::report::Report;
use crate::{Node, PeerProblem};
use dialer::Dial;
use discovery::Sighting;
use pyrosome_probe::Interface;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use targets::Target;

const INTERFACE_POLL: Duration = Duration::from_secs(1);
/// How long a refused caller stays listed after its last try.
const REFUSAL_MEMORY: Duration = Duration::from_secs(15);
/// The most strangers that are remembered, whether they called or announced themselves.
const MAX_STRANGERS: usize = 256;

#[derive(Default)]
pub(crate) struct Mesh {
    pub paths: Vec<Arc<Path>>,
    pub interfaces: Vec<Interface>,
    dials: BTreeMap<Target, Dial>,
    /// What each `--peer` resolves to.
    seeds: BTreeMap<String, Result<Vec<SocketAddr>, String>>,
    /// By service name.
    sightings: BTreeMap<String, Sighting>,
    /// Why a caller was turned away, and when.
    refusals: BTreeMap<IpAddr, (String, Instant)>,
}

impl Mesh {
    pub fn neighbours(&self) -> BTreeSet<String> {
        self.paths.iter().map(|path| path.peer.id.clone()).collect()
    }

    pub fn paths_to<'m>(&'m self, node: &'m str) -> impl Iterator<Item = &'m Arc<Path>> {
        self.paths.iter().filter(move |path| path.peer.id == node)
    }

    fn refuse(&mut self, caller: IpAddr, cause: String) {
        self.refusals.retain(|_, (_, time)| time.elapsed() < REFUSAL_MEMORY);
        if self.refusals.len() < MAX_STRANGERS || self.refusals.contains_key(&caller) {
            self.refusals.insert(caller, (cause, Instant::now()));
        }
    }

    /// The addresses that cannot be joined. `is_member` says whether a node with some id is known.
    pub fn stranger_problems(&self, own: &Report, is_member: impl Fn(&str) -> bool) -> Vec<PeerProblem> {
        let problem = |address: String, error: String| PeerProblem { node: own.profile.name.clone(), address, error };
        let seeds = self.seeds.iter().filter_map(|(seed, resolved)| {
            let error = match resolved {
                Ok(addresses) => self.failure(&self.seed_targets(addresses), None)?.1,
                Err(error) => error.clone(),
            };
            Some(problem(seed.clone(), error))
        });
        let sightings = self.sightings.values().filter_map(|sighting| {
            let (address, error) = match &sighting.mismatch {
                Some(mismatch) => (*sighting.addresses.first()?, mismatch.clone()),
                None if is_member(&sighting.id) => return None,
                None => self.failure(&self.sighted_targets(sighting, &own.profile), None)?,
            };
            Some(problem(format!("{} at {address}", sighting.name), error))
        });
        let refusals = self.refusals.iter().filter(|(_, (_, time))| time.elapsed() < REFUSAL_MEMORY);
        let refusals = refusals.map(|(caller, (error, _))| problem(caller.to_string(), error.clone()));
        seeds.chain(sightings).chain(refusals).collect()
    }
}

impl Node {
    /// Notices cables as they are plugged and pulled, sooner than silence would tell.
    pub(crate) async fn watch_interfaces(self) {
        loop {
            tokio::time::sleep(INTERFACE_POLL).await;
            let interfaces = pyrosome_probe::interfaces();
            self.update(|state| {
                let mesh = &mut state.mesh;
                if mesh.interfaces == interfaces {
                    return;
                }
                for path in &mesh.paths {
                    if let Some(gone) = path.interface.as_ref().filter(|interface| !interfaces.contains(interface)) {
                        path.close(format!("interface {} went down", gone.name));
                    }
                }
                mesh.interfaces = interfaces;
                mesh.dials.values_mut().for_each(Dial::hasten);
            });
        }
    }
}
