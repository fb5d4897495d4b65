//! The planner's picture of the cluster: who has a model's files, and what was measured.

use super::Draft;
use crate::calls::Call;
use crate::expert_load::{self, ExpertLoad};
use crate::files::{Holding, Look, WholeCopy};
use crate::identity::Identity;
use crate::measure::ASSUMED_SPEED;
use crate::report::{Rate, Report};
use crate::state::State;
use crate::{EngineChoice, Error, Node, check};
use futures_util::future::join_all;
use pyrosome_checkpoint::Model;
use pyrosome_comm::Transport;
use pyrosome_planner::{Link, LinkKind, Machine, Topology};
use pyrosome_store::{Content, ModelName, Shards};
use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Survey {
    pub model: Model,
    /// By node. `None` takes every node to have the files.
    holdings: Option<BTreeMap<String, Result<Holding, Error>>>,
    /// What all ranks are to read, once that had to be settled.
    pub content: Option<Content>,
    /// A hub's model may lie on one node at an older revision. Under any other name it would be another model.
    pub has_revisions: bool,
    /// The files that the instance must run on. `None` leaves the choice to its plan.
    pub bound: Option<Identity>,
    /// Whether those are others than it has run on so far.
    pub is_replaced: bool,
    pub draft: Option<Draft>,
}

pub(super) struct Terms<'a> {
    /// The keys of the instances whose memory counts as free.
    pub apart: &'a [String],
    /// Whether nodes that have none of the files may take part.
    pub download: bool,
    pub avoid: &'a [String],
}

impl Survey {
    pub fn imagined(model: Model) -> Self {
        Self {
            model,
            holdings: None,
            content: None,
            has_revisions: false,
            bound: None,
            is_replaced: false,
            draft: None,
        }
    }

    fn answers(&self) -> impl Iterator<Item = (&String, &Holding)> {
        self.holdings.iter().flatten().filter_map(|(node, holding)| Some((node, holding.as_ref().ok()?)))
    }

    /// Why one of these nodes could not say what it has.
    pub fn failure_among(&self, nodes: &BTreeSet<String>) -> Option<&Error> {
        let mut errors = nodes.iter().filter_map(|node| self.holdings.as_ref()?.get(node)?.as_ref().err());
        errors.find(|error| matches!(error, Error::Files { .. } | Error::DiskUnavailable { .. }))
    }

    pub fn all_wholes(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        let wholes = self.answers().filter_map(|(node, holding)| Some((node, holding.whole.as_ref()?)));
        wholes.filter(|(_, whole)| whole.model.is_valid())
    }

    pub fn all_shard_sets(&self) -> impl Iterator<Item = (&String, &Shards)> {
        let sets = self.answers().filter_map(|(node, holding)| Some((node, holding.shards.as_ref()?)));
        sets.filter(|(_, shards)| shards.model.is_valid())
    }

    /// The whole copies that match the description.
    pub fn wholes(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        self.all_wholes().filter(|(_, whole)| whole.model == self.model)
    }

    pub fn whole(&self, node: &str) -> Option<&WholeCopy> {
        self.holdings.as_ref()?.get(node)?.as_ref().ok()?.whole.as_ref().filter(|whole| whole.model == self.model)
    }

    pub fn shard_sets(&self) -> impl Iterator<Item = (&String, &Shards)> {
        self.all_shard_sets().filter(|(_, shards)| shards.model == self.model)
    }

    pub fn has_files(&self, node: &str) -> bool {
        self.holdings.is_none() || self.whole(node).is_some()
    }

    pub fn expert_load(&self) -> ExpertLoad {
        let mut total = ExpertLoad::new();
        self.answers().for_each(|(_, holding)| expert_load::add(&mut total, &holding.load));
        total
    }

    pub fn objection(&self, node: &str, download: bool) -> Option<String> {
        let whole = match self.holdings.as_ref()?.get(node) {
            Some(Ok(holding)) => holding.whole.as_ref(),
            Some(Err(error)) => return Some(format!("cannot use it ({error})")),
            None => return Some("has only just joined".to_owned()),
        };
        let is_other = whole.is_some_and(|whole| whole.is_original && whole.model != self.model) || self.dissents(node);
        if is_other && !self.has_revisions {
            return Some("has different files under that name".to_owned());
        }
        let has_some = self.has_files(node) || self.shard_sets().any(|(id, _)| id == node);
        let can_get = self.model.libllama.is_some() || download && self.wholes().next().is_some();
        (!has_some && !can_get).then(|| "does not have its files".to_owned())
    }
}

impl Node {
    /// Asks every node for its copy of the model, as `engine` would run it.
    pub(super) async fn survey(&self, name: &ModelName, look: Look, engine: EngineChoice) -> Result<Survey, Error> {
        let nodes = self.peek(|state| state.members.staying_ids());
        let inspect =
            async |node: String| (node.clone(), self.ask(&node, Call::Inspect(name.clone(), look, engine)).await);
        let holdings: BTreeMap<_, Result<Holding, _>> =
            join_all(nodes.into_iter().map(inspect).collect::<Vec<_>>()).await.into_iter().collect();
        // An original outranks a copy, and that a shard.
        let described = holdings.values().flatten().filter_map(|Holding { whole, shards, .. }| {
            let whole = whole.as_ref().map(|whole| (1 + u8::from(whole.is_original), &whole.model));
            whole.or(shards.as_ref().map(|shards| (0, &shards.model))).filter(|(_, model)| model.is_valid())
        });
        let described: Vec<_> = described.collect();
        let errors = || holdings.values().filter_map(|holding| holding.as_ref().err());
        let damage = errors().filter(|error| matches!(error, Error::Files { .. } | Error::DiskUnavailable { .. }));
        let damage = damage.min_by_key(ToString::to_string);
        // Every node must pick the same one, so it is the commonest, and not its own.
        let best = described.iter().max_by_key(|one| (one.0, described.iter().filter(|other| other == one).count()));
        match (best, damage) {
            (None | Some((0, _)), Some(damage)) => Err(damage.clone()),
            (None, None) => {
                // A node that is up and silent may well have it.
                let is_up = |node: &String| self.peek(|state| state.members.is_up(node));
                let silence = holdings.iter().find_map(|(node, holding)| match holding {
                    Err(silence @ Error::Unreachable { .. }) if is_up(node) => Some(silence.clone()),
                    _ => None,
                });
                Err(silence.unwrap_or_else(|| Error::UnknownModel(name.to_string())))
            }
            (Some(&(_, model)), _) => {
                let (model, has_revisions) = (model.clone(), matches!(name, ModelName::Hub { .. }));
                Ok(Survey { holdings: Some(holdings), has_revisions, ..Survey::imagined(model) })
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
        // Any device may come to lead, so each keeps room for the draft.
        let less_draft = |bytes: u64| bytes.saturating_sub(survey.draft.as_ref().map_or(0, |draft| draft.bytes));
        let cases = check::cases_of_rank(&survey.model, Default::default(), None);
        let machine = |report @ Report { profile, speed, .. }: &Report| {
            let (mut gpus, gpus_only) = (self.usable_gpus(report, terms.apart, &cases), report.is_gpus_only(&cases));
            gpus.iter_mut().for_each(|gpu| gpu.free_bytes = less_draft(gpu.free_bytes));
            Machine {
                id: profile.id.clone(),
                name: profile.name.clone(),
                free_bytes: less_draft(self.free_bytes(profile, terms.apart)),
                speed: speed.unwrap_or(ASSUMED_SPEED),
                threads: profile.threads,
                core_pool: profile.core_pool.clone(),
                cores: profile.cores,
                has_files: survey.has_files(&profile.id),
                unfit: match speed {
                    _ if !profile.worker => Some("runs with --no-worker".to_owned()),
                    _ if terms.avoid.contains(&profile.id) => Some("keeps failing".to_owned()),
                    None => Some("is still measuring its speed".to_owned()),
                    _ if gpus_only && gpus.is_empty() => Some(report.why_no_device(&cases)),
                    Some(_) => survey.objection(&profile.id, terms.download),
                },
                gpus,
                gpus_only,
            }
        };
        let pairs = (0..reports.len()).flat_map(|other| (0..other).map(move |one| [one, other]));
        Topology {
            machines: reports.iter().copied().map(machine).collect(),
            links: pairs.flat_map(|pair| links(pair, reports[pair[0]], reports[pair[1]])).collect(),
        }
    }
}
