//! Loading and unloading from any node: write the record, and wait for its coordinator.

use super::draft::draft_name;
use super::ledger::{Assignment, Ledger, MAX_INSTANCES, Origin, Record, Spec, Version};
use super::placing::Placer;
use super::registry::Registry;
use super::saving::Saver;
use super::snapshot::{Awaited, InstanceReport, Snapshot};
use super::status::{InstanceState, InstanceStatus};
use crate::error::Error;
use crate::files::{Files, Identity, key_of};
use crate::in_flight::PerKey;
use crate::keep_alive::KeepAlive;
use crate::named::named_model;
use pyrosome_mesh::{clock, detached};
use pyrosome_planner::Options;
use pyrosome_store::{ModelName, Shorthand};
use std::sync::Arc;
use std::time::Duration;

const MAX_ALIASES: usize = 32;
/// How long an instance may go without any coordinator taking it up.
const COORDINATOR_DEADLINE: Duration = Duration::from_secs(30);
const UNLOAD_DEADLINE: Duration = Duration::from_secs(10);

type Loaded = Result<InstanceStatus, Error>;

/// Who sees to the download of a model that no node has.
#[derive(Clone, Copy, PartialEq)]
enum Downloader {
    /// It waits, and stops the download by leaving.
    Caller,
    /// That of the instance, which is in the ledger meanwhile.
    Coordinator,
}

/// A ready run.
#[derive(Clone)]
pub(crate) struct Serving {
    pub coordinator: String,
    pub epoch: u64,
    pub identity: Identity,
    pub status: InstanceStatus,
}

fn too_many() -> String {
    format!("the cluster has {MAX_INSTANCES} instances, which is the limit; unload one")
}

/// Joins `wanted` to what the ledger holds. Gives the spec and the placement to start from if it takes a new
/// instance. `failed` is the generation of the model's instance, if that has failed.
fn merge_spec(ledger: &mut Ledger, wanted: &Spec, failed: Option<u64>) -> Result<Option<(Spec, Assignment)>, Error> {
    let (key, model) = (key_of(&wanted.model), wanted.model.to_string());
    let refuse = |reason| Err(Error::Placement { model: model.clone(), reason });
    for alias in wanted.aliases.iter().chain(&wanted.id) {
        if let Some(other) = ledger.named(alias).filter(|other| other.key() != key) {
            let other = &other.spec.model;
            return refuse(format!("the alias {alias:?} already names {other}; unload that, or choose another"));
        }
    }
    let known = ledger.get(&key);
    let mut spec = wanted.clone();
    spec.aliases.extend(known.iter().flat_map(|known| known.spec.aliases.clone()));
    spec.aliases.sort();
    spec.aliases.dedup();
    if spec.aliases.len() > MAX_ALIASES {
        return refuse(format!("an instance can have {MAX_ALIASES} aliases"));
    }
    let Some(known) = known else {
        if ledger.live().count() >= MAX_INSTANCES {
            return refuse(too_many());
        }
        return Ok(Some((spec, Assignment::default())));
    };

    let has_failed = failed == Some(known.version.generation);
    (spec.pinned, spec.download) = (spec.pinned || known.spec.pinned, spec.download || known.spec.download);
    let has_wrong_origin = match &wanted.origin {
        Origin::Overruled(_) if !known.spec.pinned && wanted.origin != known.spec.origin => true,
        _ => known.spec.origin == Origin::Shortened && wanted.options.context.is_none(),
    };
    if has_wrong_origin || !known.obeys(&wanted.options) || wanted.id.as_ref().is_some_and(|id| *id != known.id()) {
        let is_content = known.spec.pinned && !has_failed && known.assignment.fallback.is_none();
        return if is_content { Err(Error::Conflict(model)) } else { Ok(Some((spec, Assignment::default()))) };
    }
    spec.id.clone_from(&known.spec.id);
    if known.spec.pinned || wanted.options == Options::default() {
        (spec.options, spec.origin) = (known.spec.options.clone(), known.spec.origin.clone());
    }
    if has_failed {
        return Ok(Some((spec, known.assignment.clone())));
    }
    if spec.pinned && spec != known.spec {
        ledger.amend(spec, clock());
    }
    Ok(None)
}

pub(crate) struct Loader {
    pub registry: Arc<Registry>,
    pub placer: Arc<Placer>,
    pub files: Arc<Files>,
    pub saver: Arc<Saver>,
    /// Held while a model's first placement is made, so that requests for it that arrive together share it.
    pub placing: PerKey<tokio::sync::Mutex<()>>,
    /// The same while a request has an instance loaded with other options.
    pub reshaping: PerKey<tokio::sync::Mutex<()>>,
    /// For the instances that this node loads, where nothing else sets one.
    pub keep_alive: Option<KeepAlive>,
}

impl Loader {
    /// Loads and pins a model, downloading it where needed, and returns once it is ready or has failed.
    pub async fn load(&self, model: ModelName, options: Options, aliases: Vec<String>) -> Loaded {
        let spec = Spec { aliases, pinned: true, keep_alive: None, ..self.spec_of(model, options) };
        let is_taken = |alias: &&String| {
            named_model(&self.registry.mesh.members(), alias)
                .is_some_and(|named| key_of(&named.model) != key_of(&spec.model))
        };
        if let Some(alias) = spec.aliases.iter().find(is_taken) {
            let reason = format!("the alias {alias:?} already names a model in config.toml; choose another");
            return Err(Error::Placement { model: spec.model.to_string(), reason });
        }
        self.provide(spec).await
    }

    /// The same, but the instance gives way when it is idle and its memory is needed.
    pub async fn load_unpinned(&self, model: ModelName, options: Options) -> Loaded {
        self.provide(self.spec_of(model, options)).await
    }

    /// What a user means by a model, which may be a named one, and by the options given with it.
    pub fn spec_of(&self, model: ModelName, options: Options) -> Spec {
        let members = self.registry.mesh.members();
        let Some(named) = named_model(&members, &model.to_string()) else {
            return Spec { download: true, ..Spec::new(model, options) };
        };
        let spec = Spec::new(named.model.clone(), options.or(&named.options));
        let origin = match spec.options == named.options {
            true => Origin::Chosen,
            false => Origin::Overruled(named.options.clone().into()),
        };
        Spec { download: true, keep_alive: named.keep_alive, origin, ..spec }
    }

    /// Pins a model, and returns once the instance is listed, before it is downloaded or loaded. From then on it depends
    /// neither on the caller nor on this node.
    pub async fn start_load(self: &Arc<Self>, model: ModelName, options: Options, id: Option<String>) -> Loaded {
        let Spec { model, options, .. } = self.resolve(self.spec_of(model, options)).await?;
        // A name that leads nowhere is refused here, while the caller still listens.
        self.placer.plan_each(&model, Vec::new()).await?;
        self.bring_draft(&options).await?;
        let (loader, key) = (self.clone(), key_of(&model));
        let spec = Spec { pinned: true, download: true, id, ..Spec::new(model, options) };
        detached(async move { loader.want_with(&spec, Downloader::Coordinator).await }).await?;
        let cluster = self.registry.snapshot();
        cluster.ledger.get(&key).map(|record| cluster.status(record)).ok_or(Error::NotLoaded(key))
    }

    pub(super) async fn bring_draft(&self, options: &Options) -> Result<(), Error> {
        let Some(Ok(draft @ ModelName::Hub { .. })) = draft_name(options) else { return Ok(()) };
        match self.files.bring(&draft, None).await {
            // No node may download. If none has it either, placing says so.
            Err(Error::UnknownModel(_)) => Ok(()),
            brought => brought,
        }
    }

    /// Puts what short names mean in their place, for which it may ask the hub.
    pub(super) async fn resolve(&self, mut spec: Spec) -> Result<Spec, Error> {
        spec.model = self.placer.resolve(&spec.model, &spec.options, true).await?.model;
        if let Some(Ok(draft)) =
            draft_name(&spec.options).filter(|draft| draft.as_ref().is_ok_and(|one| Shorthand::of(one).is_some()))
        {
            spec.options.draft = Some(self.placer.resolve(&draft, &Options::default(), true).await?.model.to_string());
        }
        Ok(spec)
    }

    async fn provide(&self, spec: Spec) -> Loaded {
        let spec = self.resolve(spec).await?;
        self.bring_draft(&spec.options).await?;
        self.want(&spec).await?;
        let serving = self.await_serving(&key_of(&spec.model)).await?;
        Ok(serving.ok_or_else(|| Error::NotLoaded(spec.model.to_string()))?.status)
    }

    /// Makes the ledger hold an instance that meets `wanted`, and the other nodes know of it.
    pub async fn want(&self, wanted: &Spec) -> Result<(), Error> {
        self.want_with(wanted, Downloader::Caller).await
    }

    async fn want_with(&self, wanted: &Spec, downloader: Downloader) -> Result<(), Error> {
        self.registry.refresh(None).await;
        let wanted = &Spec { model: self.files.spelling(&wanted.model).await, ..wanted.clone() };
        self.placer.await_replacement(&wanted.model).await;
        let written = match self.write_record(wanted).await {
            Err(Error::UnknownModel(_))
                if downloader == Downloader::Coordinator && matches!(wanted.model, ModelName::Hub { .. }) =>
            {
                self.merge(wanted, Some(self.without_plan())).map(drop)
            }
            Err(Error::UnknownModel(_)) if wanted.download => {
                self.download(wanted).await?;
                self.write_record(wanted).await
            }
            written => written,
        };
        self.registry.refresh(Some(&key_of(&wanted.model))).await;
        written?;
        if wanted.pinned { self.saver.save().await } else { Ok(()) }
    }

    /// Downloads a model that a user has asked this node to load, and that no node has.
    pub(super) async fn download(&self, spec: &Spec) -> Result<(), Error> {
        let disk = &self.files.disk;
        if matches!(spec.model, ModelName::Hub { .. }) && disk.store.is_offline() {
            return Err(disk.store_error(pyrosome_store::Error::Offline { name: spec.model.to_string() }));
        }
        // Meanwhile the instance is shown as `downloading`.
        let (mesh, (assignment, retries)) = (&self.registry.mesh, Default::default());
        let mut version = Version { generation: clock(), author: mesh.id().to_owned(), ..Version::default() };
        mesh.edit(|Awaited(awaited)| {
            version.generation = version.generation.max(awaited.last().map_or(0, |last| last.version.generation + 1));
            awaited.push(Record { version: version.clone(), spec: spec.clone(), assignment, retries });
        });
        scopeguard::defer!(mesh.edit(|Awaited(awaited)| awaited.retain(|record| record.version != version)));
        self.files.bring(&spec.model, None).await
    }

    /// Creates the instance if one is needed and `assignment` is given. Otherwise as `merge_spec`.
    fn merge(&self, wanted: &Spec, assignment: Option<Assignment>) -> Result<Option<(Spec, Assignment)>, Error> {
        let failed =
            |(_, report): (_, &InstanceReport)| (report.state == InstanceState::Failed).then_some(report.generation);
        let failed = self.registry.snapshot().report_of(&key_of(&wanted.model)).and_then(failed);
        self.registry.update(|ledger| match (merge_spec(ledger, wanted, failed)?, assignment) {
            (Some((spec, _)), Some(assignment)) => {
                let keep_alive = spec.keep_alive.or(self.keep_alive).filter(|_| !spec.pinned);
                ledger.create(Spec { keep_alive, ..spec }, assignment, clock());
                Ok(None)
            }
            (needed, _) => Ok(needed),
        })
    }

    /// It leaves the first placement to the instance's coordinator.
    fn without_plan(&self) -> Assignment {
        Assignment { owner: self.registry.mesh.id().to_owned(), ..Assignment::default() }
    }

    async fn write_record(&self, wanted: &Spec) -> Result<(), Error> {
        if self.merge(wanted, None)?.is_none() {
            return Ok(());
        }
        let _turn = self.placing.get(&key_of(&wanted.model)).lock_owned().await;
        let Some((spec, earlier)) = self.merge(wanted, None)? else { return Ok(()) };
        let assignment = match self.placer.first_placement(&spec, &earlier).await {
            // Damaged files make a failed instance, so that the cause stays in view.
            Err(Error::Files { .. }) if wanted.pinned => self.without_plan(),
            assignment => assignment?,
        };
        // Another node may have been quicker.
        self.merge(wanted, Some(assignment)).map(drop)
    }

    /// Waits until the instance is ready or has failed for good. `None` if there is no such instance.
    /// While its coordinator is at work, the deadlines of that work bound the wait.
    pub async fn await_serving(&self, key: &str) -> Result<Option<Serving>, Error> {
        let outcome = |cluster: &Snapshot| {
            let Some(record) = cluster.ledger.get(key) else { return Some(Ok(None)) };
            if cluster.members.staying().next().is_none() {
                return Some(Err(Error::stopping(&self.registry.mesh)));
            }
            let (coordinator, report) = cluster.report_of(key)?;
            match (report.state, &report.run) {
                (InstanceState::Failed, _) => report.error.clone().map(Err),
                (InstanceState::Ready, Some(run)) => {
                    let (coordinator, identity) = (coordinator.clone(), report.identity.clone()?);
                    Some(Ok(Some(Serving { coordinator, epoch: run.epoch, identity, status: cluster.status(record) })))
                }
                _ => None,
            }
        };
        loop {
            if let Some(outcome) = self.registry.until(COORDINATOR_DEADLINE, outcome).await {
                return outcome;
            }
            let is_tended = |cluster: &Snapshot| cluster.ledger.get(key).is_none() || cluster.report_of(key).is_some();
            if self.registry.until(COORDINATOR_DEADLINE, |cluster| is_tended(cluster).then_some(())).await.is_none() {
                let reason = "no node has taken it up; `pyrosome status` shows the nodes and their problems".to_owned();
                return Err(Error::Placement { model: key.to_owned(), reason });
            }
        }
    }

    /// Removes the instance with this model name, alias or id, or ends the download that it waits for.
    pub async fn unload(&self, name: &str) -> Result<(), Error> {
        self.registry.refresh(None).await;
        let named = self.registry.model_named(name).await.ok().map(|model| key_of(&model));
        let is_named = |record: &&Record| record.id() == name.trim() || Some(record.key()) == named;
        let awaited =
            self.registry.snapshot().awaited().into_iter().find(is_named).map(|record| record.spec.model.clone());
        if let Some(model) = awaited {
            self.files.cancel(&model, self.files.nodes_named(&[])?).await;
            return Ok(());
        }
        let key = self.registry.snapshot().record_named(name).map(Record::key);
        let key = key.ok_or_else(|| Error::NotLoaded(name.to_owned()))?;
        self.registry.update(|ledger| ledger.remove(&key, true, clock()));
        tracing::info!("{key} was unloaded");
        self.registry.refresh(Some(&key)).await;
        let is_over =
            |cluster: &Snapshot| (cluster.is_released(&key) || cluster.ledger.get(&key).is_some()).then_some(());
        self.registry.until(UNLOAD_DEADLINE, is_over).await;
        self.saver.save().await
    }

    /// Stops a model's downloads on the named nodes, or on all, and keeps what has arrived. An instance that waits for
    /// them is unloaded. Gives the names of the nodes that had one.
    pub async fn cancel_download(&self, model: &ModelName, nodes: &[String]) -> Result<Vec<String>, Error> {
        let model = &self.files.meaning(model).await;
        let (key, nodes) = (key_of(model), self.files.nodes_named(nodes)?);
        self.registry.refresh(None).await;
        let state = self.registry.snapshot().state_of(&key);
        let names = self.files.cancel(model, nodes).await;
        if !matches!(state, None | Some(InstanceState::Ready | InstanceState::Failed)) && !names.is_empty() {
            self.unload(&key).await?;
        }
        Ok(names)
    }
}
