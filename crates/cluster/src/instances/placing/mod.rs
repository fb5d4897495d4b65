//! Finding a placement: ask the nodes for the model's files, plan on the measured topology, and make room.

mod binding;
mod cards;
mod choice;
mod launch;
mod needs;
mod survey;
mod topology;

pub use cards::ModelCard;

use super::draft::{Draft, draft_name};
use super::expert_load::ExpertLoads;
use super::ledger::{Assignment, Spec};
use super::registry::Registry;
use super::snapshot::Snapshot;
use crate::devices::{self, Reserved};
use crate::error::{Error, call};
use crate::files::{Depth, key_of};
use choice::Chooser;
use pyrosome_checkpoint::Model;
use pyrosome_mesh::{Mesh, blocking, lock};
use pyrosome_planner::{EngineChoice, Options, Ranking, rank};
use pyrosome_store::ModelName;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use survey::{Inspect, Survey};
use topology::{add_rdma_causes, topology};

const RELEASE_DEADLINE: Duration = Duration::from_secs(5);
/// Idle instances give way rather than squeeze a default context below this.
const USEFUL_CONTEXT: usize = 4096;

type Placed = Result<Assignment, Error>;

// To the coordinator of the unpinned instance with this key. It replies once that is idle and removed.
call!(pub(super) struct Evict(pub String) => ());

/// The unpinned instances other than `key` that hold memory, each with its coordinator. The longest idle come first.
fn evictable(cluster: &Snapshot, key: &str) -> Vec<(String, String)> {
    let unpinned = cluster.ledger.live().filter(|(other, record)| *other != key && !record.spec.pinned);
    let idle = unpinned.filter_map(|(key, _)| {
        let (coordinator, report) = cluster.report_of(key)?;
        Some((report.run.as_ref()?.idle_since.unwrap_or(u64::MAX), key, coordinator))
    });
    std::collections::BTreeSet::from_iter(idle).into_iter().map(|(_, key, node)| (key.clone(), node.clone())).collect()
}

pub(crate) struct Placer {
    mesh: Arc<Mesh>,
    registry: Arc<Registry>,
    loaded_bytes_per_s: u64,
    pub(super) expert_loads: Mutex<ExpertLoads>,
}

impl Placer {
    pub fn new(registry: Arc<Registry>, loaded_bytes_per_s: u64) -> Arc<Self> {
        let (mesh, expert_loads) = (registry.mesh.clone(), Mutex::default());
        let placer = Arc::new(Self { mesh, registry, loaded_bytes_per_s, expert_loads });
        placer.mesh.serve(&placer, async |placer, Inspect(model, depth, engine)| {
            let holding = placer.registry.files.inspect(&model, depth, engine).await?;
            let load = lock(&placer.expert_loads).iter().find(|(key, _)| *key == key_of(&model)).cloned();
            Ok((holding, load.unwrap_or_default().1))
        });
        placer
    }

    pub async fn await_measurements(&self) {
        self.registry.refresh(None).await;
        devices::await_measurements(&self.mesh).await;
    }

    /// The draft that `options` name for `model`.
    async fn find_draft(&self, name: &ModelName, model: &Model, options: &Options) -> Result<Option<Draft>, Error> {
        let Some(draft) = draft_name(options) else { return Ok(None) };
        let find = async {
            let draft = draft?;
            let survey = Survey::take(&self.mesh, &draft, Depth::Weights, EngineChoice::Auto).await;
            let (survey, model, options) = (survey.map_err(|error| error.to_string())?, model.clone(), options.clone());
            survey.wholes().next().ok_or("no node has all of it")?;
            blocking(move || Draft::new(draft, survey.model, &model, &options)).await
        };
        find.await.map(Some).map_err(|cause: String| Error::Placement {
            model: name.to_string(),
            reason: format!("its draft cannot be used: {cause}; choose a small model of the same family"),
        })
    }

    /// Ranks the placements of a model on the cluster as it is, apart from any instance of that model.
    /// `stand_in` describes the model if no node has it.
    pub async fn plan(&self, model: &ModelName, stand_in: Option<Model>, options: &Options) -> Result<Ranking, Error> {
        self.await_measurements().await;
        let mut survey = match (Survey::take(&self.mesh, model, Depth::Description, options.engine).await, stand_in) {
            (Err(Error::UnknownModel(_)), Some(description)) if description.is_valid() => Survey::imagined(description),
            (survey, _) => survey?,
        };
        survey.draft = self.find_draft(model, &survey.model, options).await?;
        Ok(self.rank_each(model, survey, vec![options.clone()]).await.1.remove(0))
    }

    /// The model's description, from the hub if no node has it, and a ranking for each of `wishes`.
    pub async fn plan_each(&self, model: &ModelName, wishes: Vec<Options>) -> Result<(Model, Vec<Ranking>), Error> {
        self.await_measurements().await;
        let survey = match Survey::take(&self.mesh, model, Depth::Description, EngineChoice::Auto).await {
            Err(Error::UnknownModel(_)) if matches!(model, ModelName::Hub { .. }) => {
                let disk = &self.registry.files.disk;
                Survey::imagined(disk.store.describe_remote(model).await.map_err(|error| disk.store_error(error))?)
            }
            survey => survey?,
        };
        Ok(self.rank_each(model, survey, wishes).await)
    }

    async fn rank_each(&self, name: &ModelName, survey: Survey, wishes: Vec<Options>) -> (Model, Vec<Ranking>) {
        let topology = topology(&self.mesh.members(), &survey, &[key_of(name)], true, &[]);
        let rank = move || {
            (Vec::from_iter(wishes.iter().map(|options| rank(&survey.model, &topology, options))), survey.model)
        };
        let (mut rankings, model) = blocking(rank).await;
        let rejections = rankings.iter_mut().flat_map(|ranking| &mut ranking.rejected);
        rejections.for_each(|rejection| add_rdma_causes(&self.mesh.members(), &mut rejection.reason));
        (model, rankings)
    }

    /// The placement of a new instance.
    pub async fn first_placement(&self, spec: &Spec, earlier: &Assignment) -> Placed {
        self.await_measurements().await;
        let mut survey = Survey::take(&self.mesh, &spec.model, Depth::Weights, spec.options.engine).await?;
        survey.draft = self.find_draft(&spec.model, &survey.model, &spec.options).await?;
        match self.choose(spec, &survey, earlier, &[], true).await {
            Err(_) if survey.wholes().next().is_none() => Err(Error::UnknownModel(spec.model.to_string())),
            assignment => assignment,
        }
    }

    /// The best placement, after removing the idle instances that are in its way if it may `evict`.
    async fn choose(
        &self,
        spec: &Spec,
        survey: &Survey,
        standing: &Assignment,
        avoid: &[String],
        evict: bool,
    ) -> Placed {
        let (key, chooser) = (key_of(&spec.model), Chooser { model: &survey.model, options: &spec.options, standing });
        let evictable = if evict { evictable(&self.registry.snapshot(), &key) } else { Vec::new() };
        let apart: Vec<String> = [key].into_iter().chain(evictable.iter().map(|(key, _)| key.clone())).collect();
        let ample = survey.model.config.context.min(spec.options.context.unwrap_or(USEFUL_CONTEXT));
        let merit = |assignment: &Assignment| assignment.plan().map(|plan| plan.context.min(ample));

        let attempt = |download: bool, avoid: &[String]| {
            let mut best: Result<(Assignment, usize), String> = Err(String::new());
            for evictions in 0..=evictable.len() {
                let topology = topology(&self.mesh.members(), survey, &apart[..=evictions], download, avoid);
                match (chooser.choose(&topology), &best) {
                    (Ok(assignment), Ok((earlier, _))) if merit(&assignment) <= merit(earlier) => {}
                    (Err(_), Ok(_)) => {}
                    (found, _) => best = found.map(|assignment| (assignment, evictions)),
                }
                if best.as_ref().is_ok_and(|(assignment, _)| merit(assignment) == Some(ample)) {
                    break;
                }
            }
            best
        };
        // Requests are waiting for an instance that has served, so it first tries the nodes that have some of its files.
        let found = attempt(!standing.served, avoid).or_else(|_| attempt(true, &[]));
        let (assignment, evictions) = found.map_err(|mut reason| {
            add_rdma_causes(&self.mesh.members(), &mut reason);
            Error::Placement { model: spec.model.to_string(), reason }
        })?;

        for (key, coordinator) in &evictable[..evictions] {
            let reserved = |node: &str| self.mesh.members().get(node)?.section::<Reserved>().0.get(key).cloned();
            let holds = |node: &str| reserved(node).is_some_and(|devices| !devices.is_empty());
            if assignment.plan().iter().flat_map(|plan| &plan.ranks).any(|rank| holds(&rank.id)) {
                self.mesh.ask(coordinator, &Evict(key.clone())).await?;
                self.registry.until(RELEASE_DEADLINE, |cluster| cluster.is_released(key).then_some(())).await;
            }
        }
        Ok(assignment)
    }
}
