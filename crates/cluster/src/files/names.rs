//! What short names mean on this cluster, without a word to the hub.

use super::Files;
use super::identity::key_of;
use crate::error::{Error, call};
use pyrosome_mesh::{clock, lock};
use pyrosome_store::{Binding, Candidates, ModelName, Shorthand};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The table starts afresh after so many.
const MAX_MEANINGS: usize = 1024;

call!(struct FindCandidates(ModelName) => Candidates);

// Gives whether the callee has any of the model's files.
call!(struct HasAny(ModelName) => bool);

call!(struct Bind(Binding) => ());

call!(struct ListBindings => Vec<Binding>);

/// By key: what short names meant when this node last looked.
#[derive(Clone, Default)]
pub(crate) struct Meanings(Arc<BTreeMap<String, ModelName>>);

impl Meanings {
    /// Any other name means itself.
    pub fn of(&self, name: &ModelName) -> ModelName {
        self.0.get(&key_of(name)).unwrap_or(name).clone()
    }
}

#[derive(Default)]
pub(crate) struct Recalled {
    /// `None` if no node has anything that the name could mean.
    pub model: Option<ModelName>,
    /// Why Ollama's model of that name does not count.
    pub passed_over: Option<String>,
}

impl Files {
    pub(super) fn serve_names(self: &Arc<Self>) {
        let mesh = &self.mesh;
        mesh.serve(self, async |files, FindCandidates(name)| {
            files.disk.read(move |store| store.candidates(&name)).await
        });
        mesh.serve(self, async |files, HasAny(model)| files.disk.read(move |store| store.has_any(&model)).await);
        mesh.serve(self, async |files, Bind(binding)| files.disk.read(move |store| store.bind(&binding)).await);
        mesh.serve(self, async |files, ListBindings| files.disk.read(|store| store.bindings()).await);
    }

    pub fn meanings(&self) -> Meanings {
        lock(&self.meanings).clone()
    }

    /// What the name means among the files that the nodes have. Any but a short name means itself, and so does one
    /// without files, which whoever looks for them finds out.
    pub async fn meaning(&self, name: &ModelName) -> ModelName {
        self.recall(name, true).await.unwrap_or_default().model.unwrap_or_else(|| name.clone())
    }

    /// With `keep`, the name goes on meaning that.
    pub async fn recall(&self, name: &ModelName, keep: bool) -> Result<Recalled, Error> {
        let is_in_use = |model: &ModelName| self.in_use().iter().any(|used| key_of(used) == key_of(model));
        let Some(shorthand) = Shorthand::of(name) else {
            return Ok(Recalled { model: Some(name.clone()), passed_over: None });
        };
        // A request for a loaded model waits for no disk.
        if let Some(model) = [name.clone(), self.meanings().of(name)].into_iter().find(is_in_use) {
            return Ok(Recalled { model: Some(model), passed_over: None });
        }
        let (mut all, mut silence) = (Vec::new(), None);
        for (_, reply) in self.mesh.ask_all(&FindCandidates(name.clone())).await {
            match reply {
                Ok(candidates) => all.push(candidates),
                Err(Error::Stopping(_)) => {}
                Err(error) => silence = Some(error),
            }
        }
        // The files may be on a node that cannot say so now.
        let is_unsure =
            silence.is_some() || self.mesh.members().others().any(|node| !self.mesh.members().is_up(&node.profile.id));
        let mut holds = BTreeMap::new();
        for candidates in all.iter_mut().filter(|_| !is_unsure) {
            let Some(Binding { model, .. }) = &candidates.binding else { continue };
            let key = key_of(model);
            if !holds.contains_key(&key) {
                let replies = self.mesh.ask_all(&HasAny(model.clone())).await;
                holds.insert(key.clone(), is_in_use(model) || replies.iter().any(|(_, has)| *has == Ok(true)));
            }
            candidates.binding.take_if(|_| !holds[&key]);
        }
        let model = Candidates::meaning(name, &all);
        match (&model, silence) {
            // That node may well have it.
            (None, Some(silence)) => return Err(silence),
            (Some(model), _) if keep && model != name => {
                let bindings = all.iter().filter_map(|one| one.binding.as_ref()).filter(|one| one.model == *model);
                let (since, is_known) = (bindings.clone().map(|one| one.since).min(), bindings.count() == all.len());
                if !is_known {
                    self.record(Binding {
                        name: shorthand.name,
                        model: model.clone(),
                        since: since.unwrap_or_else(clock),
                    })
                    .await;
                }
                self.set_meaning(name, Some(model));
            }
            _ if keep => self.set_meaning(name, None),
            _ => {}
        }
        Ok(Recalled { model, passed_over: all.into_iter().find_map(|one| one.passed_over) })
    }

    /// Makes a short name mean a model that is about to be downloaded.
    pub async fn bind(&self, name: &ModelName, model: &ModelName) {
        self.record(Binding { name: key_of(name), model: model.clone(), since: clock() }).await;
        self.set_meaning(name, Some(model));
    }

    /// On every node, so that it outlasts any of them. One that cannot write relies on the others.
    async fn record(&self, binding: Binding) {
        let replies = self.mesh.ask_all(&Bind(binding.clone())).await;
        if let Some((_, Err(error))) = replies.first().filter(|_| replies.iter().all(|(_, reply)| reply.is_err())) {
            tracing::warn!("what {} means cannot be recorded: {error}", binding.name);
        }
    }

    fn set_meaning(&self, name: &ModelName, model: Option<&ModelName>) {
        let mut meanings = lock(&self.meanings);
        let meanings = Arc::make_mut(&mut meanings.0);
        if meanings.len() >= MAX_MEANINGS {
            meanings.clear();
        }
        meanings.remove(&key_of(name));
        meanings.extend(model.map(|model| (key_of(name), model.clone())));
    }

    /// Those of all nodes, the earliest first. Some may no longer hold.
    pub async fn bindings(&self) -> Vec<Binding> {
        let replies = self.mesh.ask_all(&ListBindings).await.into_iter();
        let mut all = Vec::from_iter(replies.flat_map(|(_, bindings)| bindings).flatten());
        all.sort_by_key(|binding| binding.since);
        all
    }
}

/// Each short name with the key of its model, of those models whose keys pass `is_here`.
pub(crate) fn short_names_of(bindings: &[Binding], is_here: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let pairs = bindings.iter().rev().map(|binding| (binding.name.clone(), key_of(&binding.model)));
    pairs.filter(|(name, key)| !name.contains('/') && is_here(key)).collect()
}
