//! How a rank comes by its weights.

use super::jobs::{Job, Task};
use super::{FilesCall, blocking};
use crate::calls::Call;
use crate::{Error, Node};
use futures_util::future::try_join_all;
use pyrosome_planner::Plan;
use pyrosome_store::{Content, Cut, ModelName, RankFiles};
use serde::{Deserialize, Serialize};
use std::time::Instant;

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
            Need::Own(stamp) => Some(stamp),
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
                None
            }
        };
        let (store, name) = (store.clone(), model.clone());
        match blocking(move || store.hold(&name)).await.map_err(|error| self.store_error(error))? {
            Some((files, now)) if stamp.is_none_or(|stamp| *stamp == self.stamp_here(&now)) => Ok(Some(files)),
            Some(_) => Err(self.files_error("its files changed while the model was being placed")),
            None => Err(self.files_error("it does not have the model's files")),
        }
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
