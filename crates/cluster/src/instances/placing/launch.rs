//! From a coordinator's order to all that its run needs: a plan, and for each rank files of the same identity.

use super::Placer;
use super::choice::Chooser;
use super::needs::lacking;
use super::survey::Survey;
use super::topology::topology;
use crate::devices::Reserved;
use crate::error::Error;
use crate::files::{Depth, key_of};
use crate::instances::host::RunConfig;
use crate::instances::ledger::{Assignment, Record, Spec};
use crate::instances::reconciler::{Order, Purpose};
use crate::instances::run::Launch;
use pyrosome_mesh::{HEARTBEAT, Members};
use pyrosome_planner::{EngineKind, Plan, PlannedRank, Topology};
use pyrosome_store::ModelName;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// A plan is made again if one of its nodes turns out to have other weights.
const PLANNING_ROUNDS: usize = 3;
const LONGEST_WAIT_FOR_RETURN: Duration = Duration::from_secs(60);

impl Placer {
    /// `None` if a review finds nothing that is worth a restart.
    ///
    /// Before it gives up surviving shards, it waits for a lost node about as long as loading them again would take.
    /// So an outage is at most twice as long as it would have been with foresight.
    pub async fn find_placement(&self, order: &Order) -> Result<Option<Launch>, Error> {
        let patience = || {
            let largest = self.survivors(order).iter().map(|rank| rank.weight_bytes).max();
            Duration::from_secs(largest.unwrap_or(0) / self.loaded_bytes_per_s).min(LONGEST_WAIT_FOR_RETURN)
        };
        let may_wait = order.purpose == Purpose::Choose && !patience().is_zero();
        let Some(before) = order.record.assignment.plan().filter(|_| may_wait) else {
            return self.plan_launch(order).await;
        };
        let trial = Order { may_evict: false, ..order.clone() };
        let keeping_shards = async || {
            let launch = self.plan_launch(&trial).await.ok()?;
            launch.filter(|launch| launch.assignment.plan().is_some_and(|new| new.layout == before.layout))
        };
        // A call to a lost node fails before all others have given it up, and often while the plan is being made.
        let reached = |members: &Members| &members.staying_ids() - &members.own.unreached;
        let (earlier, mut found) = (reached(&self.mesh.members()), keeping_shards().await);
        let (nodes, wait) = (&earlier & &reached(&self.mesh.members()), patience());
        if found.is_none() && !wait.is_zero() && before.ranks.iter().any(|rank| !nodes.contains(&rank.id)) {
            tracing::info!("{} waits up to {} s for a node to return", order.record.spec.model, wait.as_secs());
            let deadline = Instant::now() + wait;
            self.registry.until(wait, |cluster| (!reached(&cluster.members).is_subset(&nodes)).then_some(())).await;
            // Its links to the others return one by one.
            while found.is_none() && Instant::now() < deadline {
                found = keeping_shards().await;
                if found.is_none() {
                    sleep(HEARTBEAT).await;
                }
            }
        }
        if found.is_some() { Ok(found) } else { self.plan_launch(order).await }
    }

    /// The ranks of a failed run whose runners are still there, and could link up again.
    fn survivors<'o>(&self, order: &'o Order) -> Vec<&'o PlannedRank> {
        let Order { record: record @ Record { assignment, .. }, purpose, .. } = order;
        let can_relink =
            |plan: &&Plan| *purpose != Purpose::Review && assignment.served && plan.engine == EngineKind::Native;
        let (members, key) = (self.mesh.members(), record.key());
        let holds = |rank: &&PlannedRank| {
            members.staying().any(|node| node.profile.id == rank.id && node.section::<Reserved>().0.contains_key(&key))
        };
        assignment.plan().filter(can_relink).into_iter().flat_map(|plan| &plan.ranks).filter(holds).collect()
    }

    async fn plan_launch(&self, order: &Order) -> Result<Option<Launch>, Error> {
        let Spec { model, download, .. } = &order.record.spec;
        self.await_measurements().await;
        let bound = order.record.assignment.identity.as_ref().and_then(|identity| identity.content.as_ref());
        let (revision, failure) = match self.survey_for(&order.record).await {
            Ok(survey) if survey.wholes().next().is_some() => return self.prepare(order, survey).await,
            Ok(survey) => {
                let content = bound.or(survey.shard_sets().next().map(|(_, shards)| &shards.content));
                let revision = content.map(|content| content.revision.clone());
                match self.prepare(order, survey).await {
                    Ok(launch) => return Ok(launch),
                    Err(error) => (revision, error),
                }
            }
            Err(error @ Error::UnknownModel(_)) => (bound.map(|content| content.revision.clone()), error),
            Err(error) => return Err(error),
        };
        if !download || order.purpose == Purpose::Review || !matches!(model, ModelName::Hub { .. }) {
            return Err(failure);
        }
        match self.registry.files.bring_back(model, revision).await {
            // Every node is offline.
            Err(Error::UnknownModel(_)) => Err(failure),
            Err(error) => Err(error),
            Ok(()) => self.prepare(order, self.survey_for(&order.record).await?).await,
        }
    }

    fn topology_for(&self, spec: &Spec, survey: &Survey, avoid: &[String]) -> Topology {
        topology(&self.mesh.members(), survey, &[key_of(&spec.model)], true, avoid)
    }

    async fn pick(&self, order: &Order, survey: &Survey) -> Result<Option<Assignment>, Error> {
        let (spec, standing) = (&order.record.spec, &order.record.assignment);
        let chooser = Chooser { model: &survey.model, options: &spec.options, standing };
        // A faster plan is no reason to take up files that may be others.
        let is_sure = survey.bound.as_ref().is_some_and(|bound| survey.failure_among(&bound.holders).is_none());
        Ok(match order.purpose {
            _ if survey.is_replaced => Some(self.choose(spec, survey, standing, &order.avoid, order.may_evict).await?),
            Purpose::Review if !is_sure => None,
            Purpose::Review => self.review(spec, survey, standing, &order.avoid).await?,
            Purpose::Follow if let Some(followed) = chooser.follow(&self.topology_for(spec, survey, &[])) => {
                Some(followed)
            }
            Purpose::Follow | Purpose::Choose => {
                let keep = || chooser.keep_shards(&self.topology_for(spec, survey, &order.avoid));
                match (!self.survivors(order).is_empty()).then(keep).flatten() {
                    None => Some(self.choose(spec, survey, standing, &order.avoid, order.may_evict).await?),
                    kept => kept,
                }
            }
        })
    }

    async fn prepare(&self, order: &Order, mut survey: Survey) -> Result<Option<Launch>, Error> {
        let (spec, mut picked) = (&order.record.spec, None);
        survey.draft = match self.find_draft(&spec.model, &survey.model, &spec.options).await {
            // Requests are waiting, and only their speed depends on it.
            Err(error) if order.record.assignment.served => {
                tracing::warn!("{error}; it runs without");
                None
            }
            draft => draft?,
        };
        for _ in 0..PLANNING_ROUNDS {
            picked = self.pick(order, &survey).await.map_err(|error| survey.explain(error))?;
            let Some(plan) = picked.as_ref().and_then(Assignment::plan) else { break };
            if survey.lacks_contents(plan) {
                let Survey { draft, bound, is_replaced, .. } = survey;
                survey = Survey::take(&self.mesh, &spec.model, Depth::Content, spec.options.engine).await?;
                (survey.draft, survey.is_replaced) = (draft, is_replaced);
                if let Some(identity) = bound {
                    survey.keep_to(identity);
                }
            }
            survey.agree(plan);
            if plan.all_ranks().all(|rank| survey.objection(&rank.id, true).is_none()) {
                break;
            }
        }
        let Some(mut assignment) = picked else { return Ok(None) };
        let (is_mine, options) = (assignment.owner == self.mesh.id(), assignment.options(&spec.options));
        let plan = assignment.fallback.as_mut().map(|(plan, _)| plan).or(assignment.chosen.as_mut());
        let Some(plan) = plan else { return Ok(None) };
        let topology = self.topology_for(spec, &survey, &[]);
        let keeps_shards = !self.survivors(order).is_empty()
            && order.record.assignment.plan().is_some_and(|before| before.layout == plan.layout);
        if let Some(recut) = survey.on_kept_shards(plan, &topology, &options).filter(|_| !keeps_shards) {
            *plan = recut;
        } else if is_mine && !keeps_shards {
            even_out_experts(plan, &spec.model, &survey, &topology);
        }
        let (sources, downloads) = survey.needs(plan).map_err(|node| {
            survey.explain(Error::Placement { model: spec.model.to_string(), reason: lacking(&node) })
        })?;
        let identity = survey.identity(plan);
        // The instance goes on serving meanwhile.
        if downloads && order.purpose == Purpose::Review {
            self.registry.files.stage(&spec.model, plan, &sources).await?;
        }
        let (Survey { model, draft, .. }, name, plan) = (survey, spec.model.clone(), plan.clone());
        let config = RunConfig {
            epoch: pyrosome_mesh::random(),
            name,
            model,
            draft,
            plan,
            transport: options.transport,
            prefills_for: None,
        };
        Ok(Some(Launch {
            config,
            assignment: Assignment { identity: Some(identity), ..assignment },
            sources,
            downloads,
        }))
    }
}

/// Only among nodes with the whole model, since it would give the others new shards at every launch.
fn even_out_experts(plan: &mut Plan, model: &ModelName, survey: &Survey, topology: &Topology) {
    if plan.ranks.iter().all(|rank| survey.has_files(&rank.id))
        && let Some(gain) = plan.even_out_experts(topology, &survey.expert_load)
    {
        tracing::info!("placing the experts of {model} by their load saves the slowest rank {:.0}%", 100.0 * gain);
    }
}
