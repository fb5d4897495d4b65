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

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Downloads(pub Vec<DownloadStatus>);
section!(Downloads);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    /// Listed only while it reads the disk, and never cancelled.
    Examine,
    Whole,
    /// A `Whole` that nobody waits for.
    Background,
    Shard,
}

struct Entry {
    key: String,
    task: Task,
    status: Option<DownloadStatus>,
    cancel: Arc<Notify>,
    /// The repository, while this is the cluster's one download from it.
    fetching: Option<String>,
}

#[derive(Default)]
struct Table {
    running: BTreeMap<u64, Entry>,
    tickets: u64,
    /// By key, the oldest first: those whose failure no request has carried to a user.
    failed: Vec<(String, DownloadStatus)>,
}

impl Table {
    /// Of the jobs that share one download, only the one that does the work.
    fn statuses(&self) -> Vec<DownloadStatus> {
        let mut shown: BTreeMap<(&str, bool), &DownloadStatus> = BTreeMap::new();
        let running = self.running.values().filter_map(|entry| Some((&entry.key, entry.status.as_ref()?)));
        for (key, status) in self.failed.iter().map(|(key, status)| (key, status)).chain(running) {
            let best = shown.entry((key, status.shard)).or_insert(status);
            if (status.state, status.done_bytes) > (best.state, best.done_bytes) {
                *best = status;
            }
        }
        shown.into_values().cloned().collect()
    }

    fn forget_failures(&mut self, key: &str) -> usize {
        self.failed.extract_if(.., |(other, _)| other == key).count()
    }
}

pub(super) struct Jobs {
    mesh: Arc<Mesh>,
    table: Mutex<Table>,
}

impl Jobs {
    pub fn new(mesh: Arc<Mesh>) -> Arc<Self> {
        Arc::new(Self { mesh, table: Mutex::default() })
    }

    fn update<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = lock(&self.table);
        let result = change(&mut table);
        self.mesh.publish(Downloads(table.statuses()));
        result
    }

    pub fn is_fetching(&self, repo: &str) -> bool {
        lock(&self.table)
            .running
            .values()
            .flat_map(|entry| &entry.fetching)
            .any(|other| other.eq_ignore_ascii_case(repo))
    }

    /// The keys of the downloads that nobody waits for.
    pub fn in_background(&self) -> Vec<String> {
        lock(&self.table)
            .running
            .values()
            .filter(|entry| entry.task == Task::Background)
            .map(|entry| entry.key.clone())
            .collect()
    }

    /// Stops a model's transfers and forgets its failures. Says whether there were any.
    pub fn cancel(&self, key: &str) -> bool {
        self.update(|table| {
            let running = table.running.values().filter(|entry| entry.key == key && entry.task != Task::Examine);
            running.inspect(|entry| entry.cancel.notify_one()).count() + table.forget_failures(key) > 0
        })
    }

    pub fn forget_failures(&self, key: &str) {
        self.update(|table| table.forget_failures(key));
    }

    pub fn begin(self: &Arc<Self>, model: &ModelName, task: Task) -> Job {
        let (mut table, key, cancel) = (lock(&self.table), key_of(model), Arc::new(Notify::new()));
        if task != Task::Examine {
            table.forget_failures(&key);
        }
        table.tickets += 1;
        let ticket = table.tickets;
        table.running.insert(ticket, Entry { key, task, status: None, cancel: cancel.clone(), fetching: None });
        Job { jobs: self.clone(), model: model.clone(), task, ticket, cancel, progress: Progress::default() }
    }
}

/// Listed until it is dropped, which also cancels it.
pub(super) struct Job {
    jobs: Arc<Jobs>,
    pub model: ModelName,
    task: Task,
    ticket: u64,
    cancel: Arc<Notify>,
    pub progress: Progress,
}

impl Job {
    fn status(&self) -> DownloadStatus {
        let status = DownloadStatus::new(&self.jobs.mesh.profile.name, &self.model, self.progress.sample());
        DownloadStatus { shard: self.task == Task::Shard, ..status }
    }

    pub fn publish(&self) {
        let status = Some(self.status()).filter(|status| self.task != Task::Examine || status.total_bytes > 0);
        self.jobs.update(|table| table.running.get_mut(&self.ticket).map(|entry| entry.status = status));
    }

    pub fn mark_fetching(&self, repo: Option<String>) {
        self.jobs.update(|table| table.running.get_mut(&self.ticket).map(|entry| entry.fetching = repo));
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
    pub fn keep_failure(&self, error: &Error) {
        if matches!(error, Error::Cancelled(_) | Error::Stopping(_)) {
            return;
        }
        tracing::warn!("{} could not be downloaded: {error}", self.model);
        let (state, error) = (DownloadState::Failed, Some(error.to_string()));
        let status = DownloadStatus { state, error, bytes_per_s: None, seconds_left: None, ..self.status() };
        self.jobs.update(|Table { failed, .. }| {
            failed.push((key_of(&self.model), status));
            failed.drain(..failed.len().saturating_sub(KEPT_FAILURES));
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.progress.cancel();
        self.jobs.update(|table| table.running.remove(&self.ticket));
    }
}
