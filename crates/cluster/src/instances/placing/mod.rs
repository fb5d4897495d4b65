//! Finding a placement: ask the nodes for the model's files, plan on the measured topology, and make room.

mod binding;
mod browse;
mod cards;
mod choice;
mod fit;
mod launch;
mod needs;
mod possible;
mod room;
mod survey;
mod topology;

pub use browse::{ListedModel, ModelDetails, ModelList, SearchResult, SearchResults};
pub use cards::ModelCard;
pub use fit::{Fit, Resolution};
pub(super) use room::{Evict, Shrink};

use super::draft::{Draft, draft_name};
use super::expert_load::ExpertLoads;
use super::ledger::{Assignment, Spec};
use super::registry::Registry;
use crate::devices;
use crate::error::Error;
use crate::files::{Depth, key_of};
use choice::Chooser;
use pyrosome_checkpoint::Model;
use pyrosome_mesh::{Mesh, blocking, lock};
use pyrosome_planner::{EngineChoice, Options, Ranking, displaces};
use pyrosome_store::ModelName;
use room::{Room, Sacrifice, is_roomier};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use survey::{Inspect, Survey};
use topology::{add_rdma_causes, topology};

/// How long a review waits for other instances to take the memory that they were planned with.
const RESERVING_DEADLINE: Duration = Duration::from_secs(5);

type Placed = Result<Assignment, Error>;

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
            let draft = self.registry.files.meaning(&draft?).await;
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

    /// Ranks the placements of a model on the cluster as it is, apart from any instance of that model and from idle pools.
    /// `stand_in` describes the model if no node has it.
    pub async fn plan(&self, model: &ModelName, stand_in: Option<Model>, options: &Options) -> Result<Ranking, Error> {
        self.await_measurements().await;
        let rank = async |mut survey: Survey| {
            survey.draft = self.find_draft(model, &survey.model, options).await?;
            Ok(self.rank_each(model, survey, vec![options.clone()]).await.1.remove(0))
        };
        let missing = match Survey::take(&self.mesh, model, Depth::Description, options.engine).await {
            Ok(survey) => {
                // Where its shards do not serve, a launch downloads it again.
                let may_download = survey.has_only_shards() && matches!(model, ModelName::Hub { .. });
                match rank(survey).await {
                    Ok(ranking) if ranking.plans.is_empty() && may_download => Error::UnknownModel(model.to_string()),
                    ranking => return ranking,
                }
            }
            Err(missing @ Error::UnknownModel(_)) => missing,
            Err(error) => return Err(error),
        };
        rank(Survey::imagined(stand_in.filter(Model::is_valid).ok_or(missing)?)).await
    }

    /// The model's description, from the hub if no node has it, and a ranking for each of `wishes`.
    pub async fn plan_each(&self, model: &ModelName, wishes: Vec<Options>) -> Result<(Model, Vec<Ranking>), Error> {
        let model = &self.resolve(model, &Options::default(), false).await?.model;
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

    async fn rank_each(&self, name: &ModelName, mut survey: Survey, wishes: Vec<Options>) -> (Model, Vec<Ranking>) {
        let (cluster, sacrifice) = (self.registry.snapshot(), Sacrifice::POOLS);
        let without = |apart: &[String]| topology(&cluster.members, &survey, apart, true, &[]);
        let topology = Room::around(&cluster, &key_of(name)).topology(sacrifice, without);
        let rank = move || {
            let possible = |options| survey.rank_possible(&topology, options);
            (Vec::from_iter(wishes.iter().map(possible)), survey.model)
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

    /// The best placement, after other instances have given way if it may `evict`.
    async fn choose(
        &self,
        spec: &Spec,
        survey: &Survey,
        standing: &Assignment,
        avoid: &[String],
        evict: bool,
    ) -> Placed {
        let chooser = Chooser { model: &survey.model, options: &spec.options, standing };
        let mut room = Room::around(&self.registry.snapshot(), &key_of(&spec.model));
        if !evict {
            room.spare(None);
        }
        loop {
            let attempt = |download: bool, avoid: &[String]| {
                let without = |apart: &[String]| topology(&self.mesh.members(), survey, apart, download, avoid);
                room.find(chooser.wanted_context(), without, |topology| chooser.choose(topology), Assignment::plan)
            };
            // Requests are waiting for an instance that has served, so it first tries the nodes that have some of its files.
            let found = attempt(!standing.served, avoid).or_else(|_| attempt(true, &[]));
            let (assignment, sacrifice, is_needed) = found.map_err(|mut reason| {
                add_rdma_causes(&self.mesh.members(), &mut reason);
                Error::Placement { model: spec.model.to_string(), reason }
            })?;
            let Some(plan) = assignment.plan() else { return Ok(assignment) };
            match room.make(&self.registry, plan, sacrifice, is_needed).await {
                // It starts with less, and a review gets it the rest.
                Err(Error::InUse(busy)) if !is_needed && room.spare(Some(&busy)) => {}
                made => return made.map(|()| assignment),
            }
        }
    }

    /// A placement that is worth restarting an idle instance for, with other instances' idle pools if it takes those.
    async fn review(
        &self,
        spec: &Spec,
        survey: &Survey,
        standing: &Assignment,
        avoid: &[String],
    ) -> Result<Option<Assignment>, Error> {
        let (key, chooser) = (key_of(&spec.model), Chooser { model: &survey.model, options: &spec.options, standing });
        // Memory may only look free.
        if self
            .registry
            .until(RESERVING_DEADLINE, |cluster| cluster.unreserved(&key).is_none().then_some(()))
            .await
            .is_none()
        {
            return Err(Error::InUse(key));
        }
        let room = Room::around(&self.registry.snapshot(), &key);
        let without = |apart: &[String]| topology(&self.mesh.members(), survey, apart, true, avoid);
        let improve = |sacrifice| chooser.improve(&room.topology(sacrifice, without));
        let (free, squeezed) =
            (improve(Sacrifice::default()), room.has_idle_pools().then(|| improve(Sacrifice::POOLS)).flatten());
        match squeezed.as_ref().and_then(Assignment::plan).zip(free.as_ref().unwrap_or(standing).plan()) {
            Some((plan, other)) if is_roomier(plan, other, chooser.wanted_context()) || displaces(plan, other) => {
                room.make(&self.registry, plan, Sacrifice::POOLS, false).await.map(|()| squeezed)
            }
            _ => Ok(free),
        }
    }
}
