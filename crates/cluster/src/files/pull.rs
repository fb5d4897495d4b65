//! Getting a whole model onto a node: from peers if any has it, and else from the hub, by one node at a time.

use super::Files;
use super::identity::{Copies, key_of};
use super::jobs::{Entry, Job, Task};
use crate::devices::Hardware;
use crate::error::{Error, call};
use pyrosome_mesh::{Caller, lock, spawn};
use pyrosome_store::{self as store, ModelName};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

/// How often a node that waits for another's download asks about it.
const POLL: Duration = Duration::from_millis(500);
const LONGEST_TURN: Duration = Duration::from_secs(30);
const MAX_BACKGROUND: usize = 32;

/// What a node has of a model, and could do about the rest.
#[derive(Serialize, Deserialize)]
struct Availability {
    /// Whether its whole copy is an original, if it has one.
    whole: Option<bool>,
    /// It is downloading from the model's repository.
    fetching: bool,
    begun_bytes: u64,
    can_download: bool,
    worker: bool,
    free_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
enum PullMode {
    /// A whole copy on the callee.
    Here,
    /// The same, but the call is answered at once.
    Background,
    /// A whole copy on any node, at this revision if the hub has it.
    Anywhere(Option<String>),
}

/// An error here says that the node has no room, which another may have.
type Pulled = Result<(), Error>;

// Gives the name in the letter case of the callee's whole copy, if it has one.
call!(struct Spell(ModelName) => Option<ModelName>);

call!(struct CheckAvailability(ModelName) => Availability);

call!(struct Pull(ModelName, PullMode) => Pulled);

// Gives whether there was a download.
call!(struct Cancel(ModelName) => bool);

// Replies once it is the caller's turn, which lasts until it hangs up.
call!(struct TakeTurn => ());

impl Files {
    pub(super) fn serve_pulls(self: &Arc<Self>) {
        self.mesh.serve(self, async |files, Spell(model)| {
            files.disk.read(move |store| Ok(store.model(&model).ok().flatten().map(|found| found.name))).await
        });
        self.mesh.serve(self, async |files, CheckAvailability(model)| files.availability(&model).await);
        self.mesh.serve(self, Self::answer_pull);
        self.mesh.serve(self, async |files, Cancel(model)| Ok(files.jobs.cancel(&key_of(&model))));
        self.mesh.serve_stream(self, async |files, TakeTurn, mut caller| {
            let _turn = caller.keep_alive(files.turn.lock()).await?;
            caller.writer.send(&Some(Ok(()))).await?;
            let _ = tokio::time::timeout(LONGEST_TURN, caller.reader.closed()).await;
            Ok(())
        });
    }

    /// The name as the model's instance or files have it, so that it keeps one id however users write it.
    pub async fn spelling(&self, model: &ModelName) -> ModelName {
        let is_it = |name: &ModelName| key_of(name) == key_of(model);
        if let Some(in_use) = self.in_use().into_iter().find(is_it) {
            return in_use;
        }
        let names = self.mesh.ask_all(&Spell(model.clone())).await.into_iter().filter_map(|(_, name)| name.ok()?);
        names.filter(is_it).max_by_key(|name| name == model).unwrap_or_else(|| model.clone())
    }

    /// Gets the whole model onto the nodes with these names or ids, or onto this one if none is named.
    /// Dropping the future stops that and keeps what has arrived.
    pub async fn pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.pull_to(model, nodes, PullMode::Here).await
    }

    /// The same without waiting. `Status::downloads` lists it until it has succeeded or is cancelled.
    pub async fn start_pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.pull_to(model, nodes, PullMode::Background).await
    }

    async fn pull_to(&self, model: &ModelName, nodes: &[String], mode: PullMode) -> Result<(), Error> {
        let nodes = if nodes.is_empty() { vec![self.mesh.id().to_owned()] } else { self.nodes_named(nodes)? };
        let pulls = self.mesh.ask_each(nodes, &Pull(self.spelling(model).await, mode)).await;
        pulls.into_iter().try_for_each(|(_, pulled)| pulled?)
    }

    /// Stops a model's downloads on these nodes, and keeps what has arrived. Gives the names of those that had one.
    pub async fn cancel(&self, model: &ModelName, nodes: Vec<String>) -> Vec<String> {
        let cancelled = self.mesh.ask_each(nodes, &Cancel(model.clone())).await;
        let had_one = cancelled.into_iter().filter(|(_, had_one)| *had_one == Ok(true));
        had_one.map(|(node, _)| self.mesh.members().name(&node)).collect()
    }

    /// Has one node download a model of which none has a whole copy. It is the one that has got furthest, or else
    /// this one, or else the one with the most room. If it is lost, the next takes over.
    pub async fn bring(&self, model: &ModelName, revision: Option<String>) -> Result<(), Error> {
        let (mut offers, silence) = self.offers(model).await;
        offers.retain(|(_, offer)| offer.can_download);
        offers.sort_by_key(|(node, offer)| {
            Reverse((offer.begun_bytes, offer.fetching, offer.worker, node == self.mesh.id(), offer.free_bytes))
        });
        let mut refusal = None;
        for (node, _) in offers {
            match self.mesh.ask(&node, &Pull(model.clone(), PullMode::Anywhere(revision.clone()))).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => _ = refusal.get_or_insert(error),
                Err(loss @ (Error::Unreachable(_) | Error::Stopping(_))) if node != self.mesh.id() => {
                    tracing::warn!("{loss}; another node downloads {model}, if one can");
                    refusal.get_or_insert(loss);
                }
                Err(error) => return Err(error),
            }
        }
        Err(refusal.or(silence).unwrap_or_else(|| Error::UnknownModel(model.to_string())))
    }

    /// Downloads a model again whose last whole copy is gone, unless a node with one comes up first.
    pub async fn bring_back(&self, model: &ModelName, revision: Option<String>) -> Result<(), Error> {
        let key = key_of(model);
        let holders = || -> Vec<String> {
            let members = self.mesh.members();
            let holders = members.staying().filter(|node| node.section::<Copies>().0.contains_key(&key));
            holders.map(|node| node.profile.id.clone()).collect()
        };
        // What these report is out of date, or the caller would have found their copies.
        let doubted = holders();
        tokio::select! {
            biased;
            brought = self.bring(model, revision) => brought,
            () = self.mesh.wait_for(|| holders().iter().any(|node| !doubted.contains(node)).then_some(())) => Ok(()),
        }
    }

    /// With the error of a node that could not look, and so may have the model.
    async fn offers(&self, model: &ModelName) -> (Vec<(String, Availability)>, Option<Error>) {
        let nodes = Vec::from_iter(self.mesh.members().staying_ids());
        let offers = self.mesh.ask_each(nodes, &CheckAvailability(model.clone())).await;
        let mut errors = offers.iter().filter_map(|(_, offer)| offer.as_ref().err());
        let silence = errors.find(|error| !matches!(error, Error::Stopping(_))).cloned();
        (offers.into_iter().filter_map(|(node, offer)| Some((node, offer.ok()?))).collect(), silence)
    }

    async fn availability(&self, model: &ModelName) -> Result<Availability, Error> {
        // Read first, so that a download that ends meanwhile is seen one way or the other.
        let fetches = |job: &Entry| job.is_fetching && job.model.untagged().eq_ignore_ascii_case(&model.untagged());
        let fetching = lock(&self.jobs.entries).values().any(fetches);
        let whole = self.examine(model, false).await?.map(|whole| whole.is_original);
        let name = model.clone();
        let (begun_bytes, space) = self.disk.read(move |store| Ok((store.bytes_begun(&name), store.space()))).await?;
        let can_download = matches!(model, ModelName::Hub { .. }) && !self.disk.store.is_offline();
        let (worker, free_bytes) =
            (self.mesh.members().own.section::<Hardware>().worker, space.map_or(0, |space| space.free_bytes));
        Ok(Availability { whole, fetching, begun_bytes, can_download, worker, free_bytes })
    }

    async fn answer_pull(self: Arc<Self>, Pull(model, mode): Pull) -> Result<Pulled, Error> {
        if !matches!(mode, PullMode::Background) {
            let job = self.jobs.begin(&model, Task::Whole);
            return job.watch(self.obtain(&job, mode)).await;
        }
        let in_background = |job: &Entry| (job.task == Task::Background).then(|| key_of(&job.model));
        let running: Vec<_> = lock(&self.jobs.entries).values().filter_map(in_background).collect();
        if !running.contains(&key_of(&model)) {
            if running.len() >= MAX_BACKGROUND {
                let cause = format!("{MAX_BACKGROUND} downloads are running, which is the limit; wait, or cancel one");
                return Err(self.disk.error(cause));
            }
            let job = self.jobs.begin(&model, Task::Background);
            job.publish();
            spawn(async move {
                let outcome = job.watch(self.obtain(&job, mode)).await.flatten();
                outcome.unwrap_or_else(|error| job.keep_failure(&error));
            });
        }
        Ok(Ok(()))
    }

    async fn obtain(&self, job: &Job, mode: PullMode) -> Result<Pulled, Error> {
        let (model, store) = (&job.model, &self.disk.store);
        let (mut turn, mut peers_failed) = (None, false);
        let outcome = loop {
            let own = self.availability(model).await?;
            let (offers, silence) = self.offers(model).await;
            // `None` sorts before a copy, and a copy before an original.
            let best = offers.iter().filter(|_| !peers_failed).map(|(_, offer)| offer.whole).max().flatten();
            if own.whole.is_some() && own.whole >= best || best.is_some() && matches!(mode, PullMode::Anywhere(_)) {
                return Ok(Ok(()));
            } else if best.is_some() {
                turn = None;
                let sources: Vec<_> =
                    offers.into_iter().filter(|(_, offer)| offer.whole == best).map(|(node, _)| node).collect();
                if sources.iter().any(|node| node == self.mesh.id()) {
                    return Ok(Ok(()));
                }
                match store.copy(model, None, self.peers(&sources), &job.progress).await {
                    Err(error @ store::Error::Peer { .. }) if own.can_download => {
                        tracing::warn!("{error}; the hub is tried next");
                        peers_failed = true;
                    }
                    outcome => break outcome,
                }
            } else if offers.iter().any(|(_, offer)| offer.fetching) {
                turn = None;
                tokio::time::sleep(POLL).await;
            } else if !matches!(model, ModelName::Hub { .. }) {
                return Err(silence.unwrap_or_else(|| Error::UnknownModel(model.to_string())));
            } else if turn.is_none() {
                turn = Some(self.take_turn().await);
            } else {
                job.update(|entry| entry.is_fetching = true);
                drop(turn);
                let revision = if let PullMode::Anywhere(revision) = &mode { revision.as_deref() } else { None };
                store.check_remote(model, &job.progress).await.map_err(|error| self.disk.store_error(error))?;
                break store.fetch(model, revision, &job.progress).await.map(drop);
            }
        };
        match outcome {
            Ok(()) => tracing::info!("{model} is whole on this node"),
            Err(error @ store::Error::NoRoom { .. }) => return Ok(Err(self.disk.store_error(error))),
            Err(error) => return Err(self.disk.store_error(error)),
        }
        self.note_whole_copies().await;
        Ok(Ok(()))
    }

    /// While the call is open, no other node decides to download. The lowest id hands out the turns.
    /// If it cannot be asked, two nodes may download the same files, which beats none.
    async fn take_turn(&self) -> Option<Caller<TakeTurn>> {
        let keeper = self.mesh.members().staying_ids().pop_first()?;
        let mut turn = self.mesh.call(&keeper, &TakeTurn).await.ok()?;
        turn.reply().await.ok().map(|()| turn)
    }
}
