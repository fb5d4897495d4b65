//! Finding a placement: ask the nodes for the model's files, plan on the measured topology, and make room.

mod binding;
mod choice;
mod draft;
mod fit;
mod launch;
mod needs;
mod survey;

pub(crate) use draft::Draft;

use crate::calls::Call;
use crate::files::{Look, blocking};
use crate::ledger::{Placement, Spec, key_of};
use crate::state::State;
use crate::{EngineChoice, Error, Node};
use choice::Chooser;
use pyrosome_checkpoint::Model;
use pyrosome_planner::{Options, Ranking};
use pyrosome_store::ModelName;
use std::time::Duration;
use survey::{Survey, Terms};

/// How long planning waits for nodes that have just met to finish measuring.
const MEASURING_DEADLINE: Duration = Duration::from_secs(20);
const RELEASE_DEADLINE: Duration = Duration::from_secs(5);
/// Idle instances give way rather than squeeze a default context below this.
const USEFUL_CONTEXT: usize = 4096;

impl State {
    /// The unpinned instances other than `key` that hold memory, each with its steward. The longest idle come first.
    fn evictable(&self, key: &str) -> Vec<(String, String)> {
        let unpinned = self.ledger.live().filter(|(other, record)| *other != key && !record.spec.pinned);
        let mut found: Vec<_> = unpinned
            .filter_map(|(key, record)| {
                let (steward, duty) = self.duty_of(record)?;
                Some((duty.run.as_ref()?.sample.idle_since.unwrap_or(u64::MAX), key.clone(), steward.to_owned()))
            })
            .collect();
        found.sort();
        found.into_iter().map(|(_, key, steward)| (key, steward)).collect()
    }

    /// The planner knows only that a pair has no RDMA link. This adds what its test found.
    fn add_rdma_causes(&self, refusal: &mut String) {
        for report in self.members.up() {
            for (link, cause) in report.links.iter().filter_map(|link| Some((link, link.no_rdma.as_ref()?))) {
                let pair = format!("no RDMA link between {} and {}", report.profile.name, self.members.name(&link.to));
                *refusal = refusal.replace(&format!("{pair};"), &format!("{pair} ({cause});"));
            }
        }
    }

    /// Whether no node holds a rank of this instance, or is about to.
    pub(crate) fn is_released(&self, key: &str) -> bool {
        self.members.up().all(|report| !report.hosted.contains_key(key) && !report.duties.contains_key(key))
    }
}

impl Node {
    pub(crate) async fn await_measurements(&self) {
        self.refresh(None).await;
        self.await_first_worker().await;
        self.until(MEASURING_DEADLINE, |state| state.is_measured().then_some(())).await;
    }

    /// Ranks the placements of a model on the cluster as it is, apart from any instance of that model.
    /// `description` stands in for the model if no node has it.
    pub async fn plan(
        &self,
        model: &ModelName,
        description: Option<Model>,
        options: &Options,
    ) -> Result<Ranking, Error> {
        self.await_measurements().await;
        let mut survey = match (self.survey(model, Look::Description, options.engine).await, description) {
            (Err(Error::UnknownModel(_)), Some(description)) if description.is_valid() => Survey::imagined(description),
            (survey, _) => survey?,
        };
        survey.draft = self.find_draft(model, &survey.model, options).await?;
        Ok(self.rank_each(model, survey, vec![options.clone()]).await.1.remove(0))
    }

    /// The model's description, from the hub if no node has it, and a ranking for each of `wishes`.
    pub async fn plan_each(&self, model: &ModelName, wishes: Vec<Options>) -> Result<(Model, Vec<Ranking>), Error> {
        self.await_measurements().await;
        let survey = match self.survey(model, Look::Description, EngineChoice::Auto).await {
            Err(Error::UnknownModel(_)) if matches!(model, ModelName::Hub { .. }) => {
                Survey::imagined(self.0.store.describe_remote(model).await.map_err(|error| self.store_error(error))?)
            }
            survey => survey?,
        };
        Ok(self.rank_each(model, survey, wishes).await)
    }

    async fn rank_each(&self, name: &ModelName, survey: Survey, wishes: Vec<Options>) -> (Model, Vec<Ranking>) {
        let terms = Terms { apart: &[key_of(name)], download: true, avoid: &[] };
        let (topology, model) = (self.peek(|state| state.topology(&survey, &terms)), survey.model);
        let (model, mut rankings) = blocking(move || {
            let rankings =
                Vec::from_iter(wishes.iter().map(|options| pyrosome_planner::rank(&model, &topology, options)));
            (model, rankings)
        })
        .await;
        let rejections = rankings.iter_mut().flat_map(|ranking| &mut ranking.rejected);
        self.peek(|state| rejections.for_each(|rejection| state.add_rdma_causes(&mut rejection.reason)));
        (model, rankings)
    }

    /// The placement of a new instance.
    pub(crate) async fn first_placement(&self, spec: &Spec, earlier: &Placement) -> Result<Placement, Error> {
        self.await_measurements().await;
        let mut survey = self.survey(&spec.model, Look::Weights, spec.options.engine).await?;
        survey.draft = self.find_draft(&spec.model, &survey.model, &spec.options).await?;
        match self.choose(spec, &survey, earlier, &[]).await {
            Err(_) if survey.wholes().next().is_none() => Err(Error::UnknownModel(spec.model.to_string())),
            placement => placement,
        }
    }

    /// The best placement, after removing the idle instances that are in its way.
    async fn choose(
        &self,
        spec: &Spec,
        survey: &Survey,
        standing: &Placement,
        avoid: &[String],
    ) -> Result<Placement, Error> {
        let (key, chooser) = (key_of(&spec.model), Chooser { model: &survey.model, options: &spec.options, standing });
        let evictable = self.peek(|state| state.evictable(&key));
        let apart: Vec<String> = [key].into_iter().chain(evictable.iter().map(|(key, _)| key.clone())).collect();
        let ample = survey.model.config.context.min(spec.options.context.unwrap_or(USEFUL_CONTEXT));
        let merit = |placement: &Placement| placement.plan().map(|plan| plan.context.min(ample));

        let attempt = |download: bool, avoid: &[String]| {
            let mut best: Result<(Placement, usize), String> = Err(String::new());
            for evictions in 0..=evictable.len() {
                let terms = Terms { apart: &apart[..=evictions], download, avoid };
                match (chooser.choose(&self.peek(|state| state.topology(survey, &terms))), &best) {
                    (Ok(placement), Ok((earlier, _))) if merit(&placement) <= merit(earlier) => {}
                    (Err(_), Ok(_)) => {}
                    (found, _) => best = found.map(|placement| (placement, evictions)),
                }
                if best.as_ref().is_ok_and(|(placement, _)| merit(placement) == Some(ample)) {
                    break;
                }
            }
            best
        };
        // Requests are waiting for an instance that has served, so it first tries the nodes that have some of its files.
        let found = attempt(!standing.served, avoid).or_else(|_| attempt(true, &[]));
        let (placement, evictions) = found.map_err(|mut reason| {
            self.peek(|state| state.add_rdma_causes(&mut reason));
            Error::Placement { model: spec.model.to_string(), reason }
        })?;

        for (key, steward) in &evictable[..evictions] {
            let holds = |node: &str| {
                self.peek(|state| state.members.get(node).is_some_and(|node| node.hosted.contains_key(key)))
            };
            if placement.plan().iter().flat_map(|plan| &plan.ranks).any(|rank| holds(&rank.id)) {
                self.ask::<()>(steward, Call::Evict(key.clone())).await?;
                self.until(RELEASE_DEADLINE, |state| state.is_released(key).then_some(())).await;
            }
        }
        Ok(placement)
    }
}
