//! Loading on demand: what a request, or the name that it uses, asks of its model's one instance.

use super::coordinator::AwaitIdle;
use super::ledger::{Origin, Record, Spec};
use super::loader::Loader;
use crate::error::Error;
use crate::files::{ReadHeader, key_of};
use crate::keep_alive::KeepAlive;
use crate::named::named_model;
use pyrosome_planner::Options;

/// What a request itself asks of its instance.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The least context. The model's limit caps it.
    pub context: Option<usize>,
    pub keep_alive: Option<KeepAlive>,
}

impl Loader {
    /// Makes sure that the instance, if there is one, suits a request. Gives what to load whenever there is none.
    pub async fn meet(&self, name: &str, demand: Demand) -> Result<Spec, Error> {
        let cluster = self.registry.snapshot();
        let mut spec = Spec::new(cluster.model_named(name)?, Options::default());
        if let Some(named) = named_model(&cluster.members, name) {
            // The owner has chosen this model, so a client's request may download it.
            (spec.options, spec.keep_alive, spec.download) = (named.options.clone(), named.keep_alive, true);
        }
        let is_named = spec.download;
        drop(cluster);
        match is_named {
            true => spec = self.resolve(spec).await?,
            false => spec.model = self.files.meaning(&spec.model).await,
        }
        spec.keep_alive = demand.keep_alive.or(spec.keep_alive);
        let is_plain = spec.options == Options::default() && demand.context.is_none();
        match self.record_of(&spec) {
            Some(record) if record.suits(&spec.options, demand.context) => Ok(record.spec.kept_for(spec)),
            None if is_plain => Ok(spec),
            // A shortened instance that is in use serves a request that has asked for nothing.
            Some(record) if is_plain => {
                Ok(Box::pin(self.reshape(spec.clone(), None)).await.unwrap_or(record.spec.kept_for(spec)))
            }
            Some(record) if !is_named => {
                // All but the context stays as whoever loaded it wanted it.
                spec.options = record.spec.options;
                spec.options.context = None;
                Box::pin(self.reshape(spec, demand.context)).await
            }
            _ => Box::pin(self.reshape(spec, demand.context)).await,
        }
    }

    fn record_of(&self, spec: &Spec) -> Option<Record> {
        self.registry.snapshot().ledger.get(&key_of(&spec.model)).cloned()
    }

    /// Loads the model as a request needs it. An instance that does not suit first gets time to finish its answers.
    async fn reshape(&self, mut spec: Spec, context: Option<usize>) -> Result<Spec, Error> {
        let (key, usual) = (key_of(&spec.model), spec.options.clone());
        if let Some(context) = context {
            self.give_context(&mut spec, context).await?;
        }
        let (context, _turn) = (context.and(spec.options.context), self.reshaping.get(&key).lock_owned().await);
        self.registry.refresh(None).await;
        if self.record_of(&spec).is_some_and(|record| !record.suits(&usual, context)) {
            let coordinator = self.registry.snapshot().report_of(&key).map(|(coordinator, _)| coordinator.clone());
            if let Some(coordinator) = coordinator {
                let is_needed = context.is_some() || usual != Options::default();
                self.registry.mesh.ask(&coordinator, &AwaitIdle(key, is_needed)).await?;
            }
        }
        if let Some(record) = self.record_of(&spec).filter(|record| record.suits(&usual, context)) {
            return Ok(record.spec.kept_for(spec));
        }
        self.bring_draft(&spec.options).await?;
        self.want(&spec).await.map(|()| spec)
    }

    async fn give_context(&self, spec: &mut Spec, context: usize) -> Result<(), Error> {
        let read = async || self.files.ask_holder(&spec.model, &ReadHeader(spec.model.clone())).await;
        let (_, header) = match read().await {
            Err(Error::UnknownModel(_)) if spec.download => {
                self.download(spec).await?;
                read().await?
            }
            header => header?,
        };
        let context = context.min(header.model.config.context.max(spec.options.context.unwrap_or(0)));
        let usual = self.placer.context_if_loaded(&header.model, &key_of(&spec.model), &spec.options).await;
        if usual.is_some_and(|usual| context < usual) {
            spec.origin = Origin::Shortened;
        }
        (spec.options.context, spec.options.pool) = (Some(context), spec.options.pool.filter(|&pool| pool >= context));
        Ok(())
    }
}

impl Spec {
    /// What loads this instance again for a request that would have been content with `wanted`.
    fn kept_for(self, wanted: Self) -> Self {
        let keep_alive = wanted.keep_alive.or(self.keep_alive);
        Self { options: self.options, origin: self.origin, keep_alive, ..wanted }
    }
}
