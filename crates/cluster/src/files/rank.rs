//! How a rank comes by its weights.

use super::FilesCall;
use super::jobs::{Job, Task};
use crate::calls::Call;
use crate::{Error, Node};
use futures_util::future::try_join_all;
use pyrosome_planner::Plan;
use pyrosome_store::{Content, Cut, ModelName, RankFiles, Stamp};
use serde::{Deserialize, Serialize};
use std::time::Instant;

const CHANGED: &str = "its files changed while the model was being loaded";

/// What the planning node has found that a rank must read. Each kind names the one content that all ranks share.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Need {
    /// Its weights come from rank 0.
    Nothing,
    /// The node's own whole copy, unchanged since it had this stamp.
    Own(String),
    /// `sources` are the ids of the nodes with whole copies.
    Shard {
        content: Content,
        cut: Box<Cut>,
        sources: Vec<String>,
    },
    Whole {
        content: Content,
        sources: Vec<String>,
    },
}

impl Need {
    /// Whether the files may have to come from another node.
    pub fn is_from_peers(&self) -> bool {
        matches!(self, Self::Shard { .. } | Self::Whole { .. })
    }
}

impl Node {
    /// Finds or fetches a rank's files. `is_awaited` says whether a failure will reach a user some other way.
    pub(crate) async fn rank_files(
        &self,
        model: &ModelName,
        need: &Need,
        is_awaited: bool,
    ) -> Result<Option<RankFiles>, Error> {
        let job = Job::begin(self, model, if matches!(need, Need::Shard { .. }) { Task::Shard } else { Task::Whole });
        let files = job.watch(self.meet(&job, need)).await;
        if let (Err(error), false) = (&files, is_awaited) {
            job.keep_failure(error);
        }
        files
    }

    async fn meet(&self, Job { model, progress, .. }: &Job, need: &Need) -> Result<Option<RankFiles>, Error> {
        let store = &self.0.store;
        let stamp = match need {
            Need::Nothing => return Ok(None),
            Need::Own(stamp) => stamp.clone(),
            Need::Shard { content, cut, sources } => {
                let start = Instant::now();
                let shard = store.shard(model, content, cut, self.peers(sources), progress).await;
                let (bytes, seconds) = (progress.moved(), start.elapsed().as_secs_f64());
                if bytes > 0 {
                    tracing::info!("received {bytes} bytes of its shard of {model} in {seconds:.3} s");
                }
                return shard.map(Some).map_err(|error| self.store_error(error));
            }
            Need::Whole { content, sources } => {
                let copied = store.copy(model, Some(&content.weights), self.peers(sources), progress).await;
                copied.map_err(|error| self.store_error(error))?;
                self.note_whole_copies().await;
                let whole = self.examine(model, false).await?;
                let whole = whole.filter(|whole| whole.content.as_ref().is_some_and(|own| own.is_same(content)));
                self.stamp_here(&whole.ok_or_else(|| self.files_error(CHANGED))?.stamp)
            }
        };
        let name = model.clone();
        self.on_disk(move |node| node.hold_whole(&name, Some(&stamp))).await.map(Some)
    }

    /// Blocks while it reads.
    pub(crate) fn hold_whole(&self, model: &ModelName, stamp: Option<&str>) -> Result<RankFiles, Error> {
        match self.0.store.hold(model).map_err(|error| self.store_error(error))? {
            Some(files) if stamp.is_none_or(|stamp| stamp == self.stamp_here(&files.stamp)) => Ok(files),
            Some(_) => Err(self.files_error(CHANGED)),
            None => Err(self.files_error(format!("the files of {model} are gone"))),
        }
    }

    /// What the tokenizer opens, given the need of rank 0. Blocks while it reads.
    pub(crate) fn hold_vocabulary(&self, model: &ModelName, need: &Need) -> Result<RankFiles, Error> {
        match need {
            Need::Shard { content, .. } => {
                let held = self.0.store.hold_vocabulary(model, content).map_err(|error| self.store_error(error))?;
                held.ok_or_else(|| self.files_error(CHANGED))
            }
            Need::Own(stamp) => self.hold_whole(model, Some(stamp)),
            Need::Whole { .. } | Need::Nothing => self.hold_whole(model, None),
        }
    }

    /// Comes after files were read. One that was written or replaced meanwhile may have given parts of two models.
    pub(crate) async fn check_unchanged(&self, stamps: Vec<Stamp>) -> Result<(), Error> {
        let check = |node: &Self, stamp: &Stamp| match stamp.is_current().map_err(|error| node.store_error(error))? {
            true => Ok(()),
            false => Err(node.files_error(CHANGED)),
        };
        self.on_disk(move |node| stamps.iter().try_for_each(|stamp| check(node, stamp))).await
    }

    /// Brings the files of a plan to its nodes, while the instance still runs on another.
    pub(crate) async fn stage(&self, model: &ModelName, plan: &Plan, needs: &[Need]) -> Result<(), Error> {
        let calls =
            plan.ranks.iter().zip(needs).filter(|(_, need)| need.is_from_peers()).map(|(rank, need)| {
                self.ask::<()>(&rank.id, Call::Files(FilesCall::Stage(model.clone(), need.clone())))
            });
        try_join_all(calls.collect::<Vec<_>>()).await.map(drop)
    }
}
