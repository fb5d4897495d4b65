//! Loading and unloading from any node: write the record, and wait for its steward.

use crate::identity::Identity;
use crate::ledger::{MAX_INSTANCES, Placement, Record, Spec, key_of};
use crate::state::{State, clock};
use crate::{Error, InstanceState, InstanceStatus, Node, Options, Split, TransportChoice};
use pyrosome_checkpoint::capacity::granules;
use pyrosome_store::ModelName;
use std::time::Duration;

const MAX_ALIASES: usize = 32;
/// How long an instance may go without any steward taking it up.
const STEWARD_DEADLINE: Duration = Duration::from_secs(30);
const UNLOAD_DEADLINE: Duration = Duration::from_secs(10);

/// A ready run.
#[derive(Clone)]
pub(crate) struct Serving {
    pub steward: String,
    pub epoch: u64,
    pub identity: Identity,
    pub status: InstanceStatus,
}

fn too_many() -> String {
    format!("the cluster has {MAX_INSTANCES} instances, which is the limit; unload one")
}

impl Record {
    /// Whether the instance meets every explicit choice in `options`, or will when it can.
    fn obeys(&self, options: &Options) -> bool {
        let Some(plan) = self.placement.chosen.as_ref().filter(|_| *options != self.spec.options) else {
            return *options == self.spec.options || *options == Options::default();
        };
        let is_named = |rank: &pyrosome_planner::PlannedRank| {
            options.on.iter().any(|name| name.trim() == rank.id || name.trim().eq_ignore_ascii_case(&rank.name))
        };
        let count = options.nodes.or(Some(options.on.len()).filter(|&count| count > 0));
        options.engine.allows(plan.engine)
            && (options.split == Split::Auto || options.split == plan.split)
            && (options.transport == TransportChoice::Auto || options.transport == self.spec.options.transport)
            && count.is_none_or(|count| count == plan.nodes().count())
            && (options.on.is_empty() || plan.ranks.iter().all(is_named))
            && (options.draft.is_none() || options.draft == self.spec.options.draft)
            && options.kv_type.is_none_or(|kv_type| kv_type == plan.kv_type)
            && options.context.is_none_or(|context| context == plan.context)
            && options.pool.is_none_or(|pool| granules(pool) == plan.pool_tokens)
    }
}

impl State {
    /// Joins `wanted` to what the ledger holds. Gives the spec and the placement to start from if it takes a new instance.
    fn weigh(&mut self, wanted: &Spec) -> Result<Option<(Spec, Placement)>, Error> {
        let (key, model) = (key_of(&wanted.model), wanted.model.to_string());
        let refuse = |reason| Err(Error::Placement { model: model.clone(), reason });
        for alias in wanted.aliases.iter().chain(&wanted.id) {
            if let Some(other) = self.ledger.named(alias).filter(|other| other.key() != key) {
                return refuse(format!(
                    "the alias {alias:?} already names {}; unload that, or choose another",
                    other.spec.model
                ));
            }
        }
        let known = self.ledger.get(&key);
        let mut spec = wanted.clone();
        spec.aliases.extend(known.iter().flat_map(|known| known.spec.aliases.clone()));
        spec.aliases.sort();
        spec.aliases.dedup();
        if spec.aliases.len() > MAX_ALIASES {
            return refuse(format!("an instance can have {MAX_ALIASES} aliases"));
        }
        let Some(known) = known else {
            if self.ledger.live().count() >= MAX_INSTANCES {
                return refuse(too_many());
            }
            return Ok(Some((spec, Placement::default())));
        };

        let has_failed = self.duty_of(known).is_some_and(|(_, duty)| duty.state == InstanceState::Failed);
        (spec.pinned, spec.download) = (spec.pinned || known.spec.pinned, spec.download || known.spec.download);
        if !known.obeys(&wanted.options) || wanted.id.as_ref().is_some_and(|id| *id != known.id()) {
            let is_content = known.spec.pinned && !has_failed && known.placement.fallback.is_none();
            return if is_content { Err(Error::Conflict(model)) } else { Ok(Some((spec, Placement::default()))) };
        }
        spec.id.clone_from(&known.spec.id);
        if known.spec.pinned || wanted.options == Options::default() {
            spec.options = known.spec.options.clone();
        }
        if has_failed {
            return Ok(Some((spec, known.placement.clone())));
        }
        if spec.pinned && spec != known.spec {
            self.ledger.amend(spec, clock());
        }
        Ok(None)
    }
}

impl Node {
    /// Loads and pins a model, downloading it where needed, and returns once it is ready or has failed.
    pub async fn load(
        &self,
        model: ModelName,
        options: Options,
        aliases: Vec<String>,
    ) -> Result<InstanceStatus, Error> {
        self.provide(Spec { model, options, aliases, pinned: true, download: true, id: None }).await
    }

    /// The same, but the instance gives way when it is idle and its memory is needed.
    pub async fn load_unpinned(&self, model: ModelName, options: Options) -> Result<InstanceStatus, Error> {
        self.provide(Spec { model, options, aliases: Vec::new(), pinned: false, download: true, id: None }).await
    }

    /// Pins a model under an id, and returns once the instance is listed, before it is downloaded or loaded.
    pub async fn start_load(&self, model: ModelName, options: Options, id: String) -> Result<(), Error> {
        // A name that leads nowhere is refused here, while the caller still listens.
        self.plan_each(&model, Vec::new()).await?;
        let key = key_of(&model);
        let awaited =
            |state: &State| state.awaited().iter().find(|record| record.key() == key).map(|record| record.id());
        match self.peek(|state| (awaited(state), state.awaited().len())) {
            (Some(other), _) => return if other == id { Ok(()) } else { Err(Error::Conflict(model.to_string())) },
            (None, MAX_INSTANCES..) => return Err(Error::Placement { model: model.to_string(), reason: too_many() }),
            (None, _) => {}
        }
        let spec = Spec { model, options, aliases: Vec::new(), pinned: true, download: true, id: Some(id) };
        let node = self.clone();
        let wanting =
            tokio::spawn(async move { node.want(&spec).await.inspect_err(|error| tracing::warn!("{error}")) });
        tokio::select! {
            wanted = wanting => wanted.unwrap_or_else(|_| Err(self.stopping())),
            Some(_) = self.until(STEWARD_DEADLINE, awaited) => Ok(()),
        }
    }

    async fn provide(&self, spec: Spec) -> Result<InstanceStatus, Error> {
        self.bring_draft(&spec.options).await?;
        self.want(&spec).await?;
        let serving = self.await_serving(&key_of(&spec.model)).await?;
        Ok(serving.ok_or_else(|| Error::NotLoaded(spec.model.to_string()))?.status)
    }

    /// Makes the ledger hold an instance that meets `wanted`, and the other nodes know of it.
    pub(crate) async fn want(&self, wanted: &Spec) -> Result<(), Error> {
        self.refresh(None).await;
        let wanted = &Spec { model: self.spelling(&wanted.model).await, ..wanted.clone() };
        self.await_replacement(&wanted.model).await;
        let written = match self.write_record(wanted).await {
            Err(Error::UnknownModel(_)) if wanted.download => {
                self.bring_for_user(wanted).await?;
                self.write_record(wanted).await
            }
            written => written,
        };
        self.refresh(Some(&key_of(&wanted.model))).await;
        written?;
        if wanted.pinned { self.save().await } else { Ok(()) }
    }

    async fn write_record(&self, wanted: &Spec) -> Result<(), Error> {
        if self.update(|state| state.weigh(wanted))?.is_none() {
            return Ok(());
        }
        let _turn = self.0.creating.lock().await;
        let Some((spec, earlier)) = self.update(|state| state.weigh(wanted))? else { return Ok(()) };
        let placement = match self.first_placement(&spec, &earlier).await {
            // Damaged files make a failed instance, so that the cause stays in view.
            Err(Error::Files { .. }) if wanted.pinned => {
                Placement { owner: self.id().to_owned(), ..Placement::default() }
            }
            placement => placement?,
        };
        self.update(|state| {
            // Another node may have been quicker.
            state
                .weigh(wanted)?
                .into_iter()
                .for_each(|(spec, _)| state.ledger.create(spec, placement.clone(), clock()));
            Ok(())
        })
    }

    /// Waits until the instance is ready or has failed for good. `None` if there is no such instance.
    /// While its steward is at work, the deadlines of that work bound the wait.
    pub(crate) async fn await_serving(&self, key: &str) -> Result<Option<Serving>, Error> {
        let outcome = |state: &State| {
            let Some(record) = state.ledger.get(key) else { return Some(Ok(None)) };
            if state.members.staying().next().is_none() {
                return Some(Err(self.stopping()));
            }
            let (steward, duty) = state.duty_of(record)?;
            match (duty.state, &duty.run) {
                (InstanceState::Failed, _) => duty.error.clone().map(Err),
                (InstanceState::Ready, Some(run)) => Some(Ok(Some(Serving {
                    steward: steward.to_owned(),
                    epoch: run.epoch,
                    identity: duty.identity.clone()?,
                    status: state.instance_status(record),
                }))),
                _ => None,
            }
        };
        loop {
            if let Some(outcome) = self.until(STEWARD_DEADLINE, outcome).await {
                return outcome;
            }
            let is_tended = |state: &State| state.ledger.get(key).is_none_or(|record| state.duty_of(record).is_some());
            self.until(STEWARD_DEADLINE, |state| is_tended(state).then_some(())).await.ok_or_else(|| {
                let reason = "no node has taken it up; `pyrosome status` shows the nodes and their problems".to_owned();
                Error::Placement { model: key.to_owned(), reason }
            })?;
        }
    }

    pub(crate) fn stopping(&self) -> Error {
        Error::Stopping(self.0.profile.name.clone())
    }

    /// Removes the instance with this model name, alias or id.
    pub async fn unload(&self, name: &str) -> Result<(), Error> {
        self.refresh(None).await;
        if self.cancel_awaited(name).await {
            return Ok(());
        }
        let key = self.update(|state| {
            let key = state.ledger.named(name).ok_or_else(|| Error::NotLoaded(name.to_owned()))?.key();
            state.ledger.unload(&key, clock());
            Ok::<_, Error>(key)
        })?;
        tracing::info!("{key} was unloaded");
        self.refresh(Some(&key)).await;
        self.until(UNLOAD_DEADLINE, |state| {
            (state.is_released(&key) || state.ledger.get(&key).is_some()).then_some(())
        })
        .await;
        self.save().await
    }
}
