//! The planner's picture of the cluster: who has a model's files, and what was measured.

use crate::calls::Call;
use crate::expert_load::{self, ExpertLoad};
use crate::files::{Holding, Look};
use crate::measure::ASSUMED_SPEED;
use crate::report::{Rate, Report};
use crate::state::State;
use crate::{Error, Node};
use futures_util::future::join_all;
use pyrosome_checkpoint::Model;
use pyrosome_comm::Transport;
use pyrosome_planner::{Link, LinkKind, Machine, Topology};
use pyrosome_store::ModelName;
use std::collections::BTreeMap;

pub(super) struct Survey {
    pub model: Model,
    /// By node. `None` takes every node to have the files.
    holdings: Option<BTreeMap<String, Result<Holding, Error>>>,
}

pub(super) struct Terms<'a> {
    /// The keys of the instances whose memory counts as free.
    pub apart: &'a [String],
    pub download: bool,
    pub avoid: &'a [String],
}

impl Survey {
    pub fn imagined(model: Model) -> Self {
        Self { model, holdings: None }
    }

    pub fn has_files(&self, node: &str) -> bool {
        self.holdings.as_ref().is_none_or(|holdings| matches!(holdings.get(node), Some(Ok(Holding::Has(..)))))
    }

    pub fn expert_load(&self) -> ExpertLoad {
        let mut total = ExpertLoad::new();
        for holding in self.holdings.iter().flat_map(BTreeMap::values) {
            if let Ok(Holding::Has(_, load)) = holding {
                expert_load::add(&mut total, load);
            }
        }
        total
    }

    fn objection(&self, node: &str, download: bool) -> Option<String> {
        match self.holdings.as_ref()?.get(node) {
            Some(Ok(Holding::Has(own, _))) if **own == self.model => None,
            Some(Ok(Holding::Has(..))) => Some("has different files under that name".to_owned()),
            Some(Ok(Holding::Lacks { can_download: true })) if download => None,
            Some(Ok(Holding::Lacks { .. })) | None => Some("does not have its files".to_owned()),
            Some(Err(error)) => Some(format!("cannot use it ({error})")),
        }
    }
}

impl Node {
    /// Asks every node for its copy of the model.
    pub(super) async fn survey(&self, name: &ModelName, look: Look) -> Result<Survey, Error> {
        let nodes: Vec<_> =
            self.peek(|state| state.members.staying().map(|report| report.profile.id.clone()).collect());
        let inspect = async |node: String| (node.clone(), self.ask(&node, Call::Inspect(name.clone(), look)).await);
        let holdings: BTreeMap<_, _> =
            join_all(nodes.into_iter().map(inspect).collect::<Vec<_>>()).await.into_iter().collect();
        let copies = || {
            holdings.values().filter_map(|holding| match holding {
                Ok(Holding::Has(model, _)) if model.is_valid() => Some(model),
                _ => None,
            })
        };
        // Every node must pick the same one, so it is the commonest, and not its own.
        match copies().max_by_key(|model| copies().filter(|other| other == model).count()) {
            Some(model) => Ok(Survey { model: Model::clone(model), holdings: Some(holdings) }),
            None => {
                let errors = holdings.into_values().filter_map(Result::err);
                let damage = errors.filter(|error| matches!(error, Error::Files { .. })).min_by_key(Error::to_string);
                Err(damage.unwrap_or_else(|| Error::UnknownModel(name.to_string())))
            }
        }
    }
}

/// The links between two nodes that work in both directions, each as slow as its slower direction.
fn links(between: [usize; 2], one: &Report, other: &Report) -> Vec<Link> {
    let link = |there: &Rate| {
        let back = other.rates_to(&one.profile.id).iter().find(|back| back.kind == there.kind)?;
        Some(Link {
            between,
            kind: match there.kind {
                Transport::Shm => LinkKind::Shm,
                Transport::Tcp => LinkKind::Tcp,
                Transport::Rdma => LinkKind::Rdma,
            },
            // Each figure is half of a round trip over the same cable, so the lower one had less noise.
            latency_s: there.latency_s.min(back.latency_s),
            bytes_per_s: there.bandwidth().min(back.bandwidth()),
        })
    };
    one.rates_to(&other.profile.id).iter().filter_map(link).collect()
}

impl State {
    /// Whether every worker knows its own speed, and what its link to each other worker is like.
    pub(super) fn is_measured(&self) -> bool {
        let workers = || self.members.staying().filter(|report| report.profile.worker);
        workers().all(|one| {
            let is_known =
                |id: &String| *id == one.profile.id || one.unreached.contains(id) || !one.rates_to(id).is_empty();
            one.speed.is_some() && workers().all(|other| is_known(&other.profile.id))
        })
    }

    pub(super) fn topology(&self, survey: &Survey, terms: &Terms) -> Topology {
        let mut reports: Vec<&Report> = self.members.staying().collect();
        reports.sort_by_key(|report| (&report.profile.name, &report.profile.id));
        let machine = |Report { profile, speed, .. }: &Report| Machine {
            id: profile.id.clone(),
            name: profile.name.clone(),
            free_bytes: self.free_bytes(profile, terms.apart),
            speed: speed.unwrap_or(ASSUMED_SPEED),
            threads: profile.threads,
            core_pool: profile.core_pool.clone(),
            cores: profile.cores,
            has_files: survey.has_files(&profile.id),
            gpus: Vec::new(),
            gpus_only: false,
            unfit: match speed {
                _ if !profile.worker => Some("runs with --no-worker".to_owned()),
                _ if terms.avoid.contains(&profile.id) => Some("keeps failing".to_owned()),
                None => Some("is still measuring its speed".to_owned()),
                Some(_) => survey.objection(&profile.id, terms.download),
            },
        };
        let pairs = (0..reports.len()).flat_map(|other| (0..other).map(move |one| [one, other]));
        Topology {
            machines: reports.iter().copied().map(machine).collect(),
            links: pairs.flat_map(|pair| links(pair, reports[pair[0]], reports[pair[1]])).collect(),
        }
    }
}
