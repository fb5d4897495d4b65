//! The transfers under way on this node, as `status` lists them.

use super::identity::key_of;
use crate::error::Error;
use pyrosome_mesh::{Mesh, lock, section};
use pyrosome_planner::size;
use pyrosome_store::{Activity, ModelName, Progress, Sample};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;

/// Each sample goes to every node.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const KEPT_FAILURES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DownloadState {
    Failed,
    /// For the hub's first answer, or for another download of the same files.
    Waiting,
    /// Hashing what is on the node's disk.
    Checking,
    Downloading,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DownloadStatus {
    pub node: String,
    pub model: String,
    pub state: DownloadState,
    /// Whether it is one rank's slices and not the whole model.
    pub shard: bool,
    /// The node that sends it. `None` while downloading means the hub.
    pub peer: Option<String>,
    pub done_bytes: u64,
    /// 0 until it is known.
    pub total_bytes: u64,
    /// Over the last few seconds.
    pub bytes_per_s: Option<f64>,
    pub seconds_left: Option<f64>,
    pub error: Option<String>,
}

impl DownloadStatus {
    pub fn new(node: &str, model: &ModelName, sample: Sample) -> Self {
        let Sample { activity, done, total, bytes_per_s } = sample;
        let (state, peer) = match activity {
            Activity::Waiting => (DownloadState::Waiting, None),
            Activity::Checking => (DownloadState::Checking, None),
            Activity::Hub => (DownloadState::Downloading, None),
            Activity::Peer(peer) => (DownloadState::Downloading, Some(peer)),
        };
        Self {
            node: node.to_owned(),
            model: model.to_string(),
            state,
            shard: false,
            peer,
            done_bytes: done,
            total_bytes: total,
            bytes_per_s: bytes_per_s.map(f64::round),
            seconds_left: bytes_per_s.filter(|speed| *speed >= 1.0).map(|speed| ((total - done) as f64 / speed).ceil()),
            error: None,
        }
    }
}

/// Bytes, source, speed and time left, without the model and the node.
impl fmt::Display for DownloadStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = format!("{} of {}", size(self.done_bytes), size(self.total_bytes));
        let what = if self.shard { "its shard " } else { "" };
        match (self.state, &self.peer) {
            (DownloadState::Failed, _) => write!(formatter, "failed: {}", self.error.as_deref().unwrap_or_default()),
            (DownloadState::Waiting, _) if self.total_bytes == 0 => write!(formatter, "waiting"),
            (DownloadState::Waiting, _) => write!(formatter, "{bytes}, waiting"),
            (DownloadState::Checking, _) => write!(formatter, "{bytes}, checking the disk"),
            (DownloadState::Downloading, Some(peer)) => write!(formatter, "{bytes}, {what}from {peer}"),
            (DownloadState::Downloading, None) => write!(formatter, "{bytes}, from the hub"),
        }?;
        if let Some(speed) = self.bytes_per_s {
            write!(formatter, ", {}/s", size(speed as u64))?;
        }
        match self.seconds_left.map(|seconds| seconds as u64) {
            None => Ok(()),
            Some(seconds @ ..120) => write!(formatter, ", {seconds} s left"),
            Some(seconds @ ..7200) => write!(formatter, ", {} min left", seconds / 60),
            Some(seconds) => write!(formatter, ", {} h {} min left", seconds / 3600, seconds / 60 % 60),
        }
    }
}

section!(pub(crate) struct Downloads(Vec<DownloadStatus>));

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    /// Listed only while it reads the disk, and never cancelled.
    Examine,
    Whole,
    /// A `Whole` that nobody waits for.
    Background,
    Shard,
    /// One that has ended, and whose failure no request has carried to a user.
    Failed,
}

pub(super) struct Entry {
    pub model: ModelName,
    pub task: Task,
    /// Whether it is the cluster's one download from the model's repository.
    pub is_fetching: bool,
    status: Option<DownloadStatus>,
    cancel: Arc<Notify>,
}

pub(super) struct Jobs {
    mesh: Arc<Mesh>,
    /// By number, the oldest first.
    pub entries: Mutex<BTreeMap<u64, Entry>>,
}

impl Jobs {
    pub fn new(mesh: Arc<Mesh>) -> Arc<Self> {
        Arc::new(Self { mesh, entries: Mutex::default() })
    }

    /// Of the jobs that share one download, it publishes only the one that does the work.
    fn update(&self, change: impl FnOnce(&mut BTreeMap<u64, Entry>)) {
        let mut entries = lock(&self.entries);
        change(&mut entries);
        let mut all = Vec::from_iter(entries.values().filter_map(|entry| Some((entry, entry.status.as_ref()?))));
        all.sort_by_key(|(_, status)| (status.state, status.done_bytes));
        let shown =
            BTreeMap::from_iter(all.iter().map(|&(entry, status)| ((key_of(&entry.model), status.shard), status)));
        self.mesh.publish(Downloads(shown.into_values().cloned().collect()));
    }

    /// Stops a model's transfers and forgets its failures. Says whether there were any.
    pub fn cancel(&self, key: &str) -> bool {
        let is_transfer = |entry: &&Entry| key_of(&entry.model) == key && entry.task != Task::Examine;
        let count = lock(&self.entries).values().filter(is_transfer).inspect(|entry| entry.cancel.notify_one()).count();
        self.forget_failures(key);
        count > 0
    }

    pub fn forget_failures(&self, key: &str) {
        self.update(|entries| entries.retain(|_, entry| entry.task != Task::Failed || key_of(&entry.model) != key));
    }

    pub fn begin(self: &Arc<Self>, model: &ModelName, task: Task) -> Job {
        if task != Task::Examine {
            self.forget_failures(&key_of(model));
        }
        let (mut entries, cancel) = (lock(&self.entries), Arc::new(Notify::new()));
        let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
        let entry = Entry { model: model.clone(), task, is_fetching: false, status: None, cancel: cancel.clone() };
        entries.insert(number, entry);
        Job { jobs: self.clone(), model: model.clone(), task, number, cancel, progress: Progress::default() }
    }
}

/// Listed until it is dropped, which also cancels it.
pub(super) struct Job {
    jobs: Arc<Jobs>,
    pub model: ModelName,
    task: Task,
    number: u64,
    cancel: Arc<Notify>,
    pub progress: Progress,
}

impl Job {
    fn status(&self) -> DownloadStatus {
        let status = DownloadStatus::new(&self.jobs.mesh.profile.name, &self.model, self.progress.sample());
        DownloadStatus { shard: self.task == Task::Shard, ..status }
    }

    pub fn update(&self, change: impl FnOnce(&mut Entry)) {
        self.jobs.update(|entries| _ = entries.get_mut(&self.number).map(change));
    }

    pub fn publish(&self) {
        let status = Some(self.status()).filter(|status| self.task != Task::Examine || status.total_bytes > 0);
        self.update(|entry| entry.status = status);
    }

    /// Waits for `work` and publishes its progress, unless it is cancelled or the node stops.
    pub async fn watch<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let samples = async {
            loop {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                self.publish();
            }
        };
        tokio::select! {
            biased;
            result = self.jobs.mesh.unless_leaving(work) => result.unwrap_or_else(|| Err(Error::stopping(&self.jobs.mesh))),
            () = self.cancel.notified() => Err(Error::Cancelled(self.model.to_string())),
            never = samples => never,
        }
    }

    /// Keeps a failure in view until the model is tried again, cancelled or removed.
    pub fn keep_failure(self, error: &Error) {
        if matches!(error, Error::Cancelled(_) | Error::Stopping(_)) {
            return;
        }
        tracing::warn!("{} could not be downloaded: {error}", self.model);
        let (state, error) = (DownloadState::Failed, Some(error.to_string()));
        let status = DownloadStatus { state, error, bytes_per_s: None, seconds_left: None, ..self.status() };
        self.update(|entry| (entry.task, entry.status, entry.is_fetching) = (Task::Failed, Some(status), false));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.progress.cancel();
        self.jobs.update(|entries| {
            entries.retain(|&number, entry| number != self.number || entry.task == Task::Failed);
            let failures = entries.iter().rev().filter(|(_, entry)| entry.task == Task::Failed);
            failures.map(|(&number, _)| number).nth(KEPT_FAILURES).and_then(|oldest| entries.remove(&oldest));
        });
    }
}
