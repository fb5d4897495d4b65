//! The transfers under way on this node, as `status` lists them.

use crate::ledger::key_of;
use crate::{Error, Node, size};
use pyrosome_store::{Activity, ModelName, Progress, Sample};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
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
pub(crate) struct Jobs {
    running: BTreeMap<u64, Entry>,
    tickets: u64,
    /// By key, the oldest first: those whose failure no request has carried to a user.
    failed: Vec<(String, DownloadStatus)>,
}

impl Jobs {
    /// Of the jobs that share one download, only the one that does the work.
    pub fn statuses(&self) -> Vec<DownloadStatus> {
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

    pub(super) fn is_fetching(&self, repo: &str) -> bool {
        self.running.values().filter_map(|entry| entry.fetching.as_ref()).any(|other| other.eq_ignore_ascii_case(repo))
    }

    /// The keys of the downloads that nobody waits for.
    pub(super) fn in_background(&self) -> Vec<&str> {
        self.running.values().filter(|entry| entry.task == Task::Background).map(|entry| &*entry.key).collect()
    }

    /// Stops a model's transfers and forgets its failures. Says whether there were any.
    pub(super) fn cancel(&mut self, key: &str) -> bool {
        let running = self.running.values().filter(|entry| entry.key == key && entry.task != Task::Examine);
        running.inspect(|entry| entry.cancel.notify_one()).count() + self.forget_failures(key) > 0
    }

    pub(super) fn forget_failures(&mut self, key: &str) -> usize {
        self.failed.extract_if(.., |(other, _)| other == key).count()
    }
}

/// Listed until it is dropped.
pub(super) struct Job {
    node: Node,
    pub model: ModelName,
    task: Task,
    ticket: u64,
    cancel: Arc<Notify>,
    pub progress: Progress,
}

impl Job {
    pub fn begin(node: &Node, model: &ModelName, task: Task) -> Self {
        let (key, cancel) = (key_of(model), Arc::new(Notify::new()));
        let ticket = node.peek(|state| {
            let jobs = &mut state.files.jobs;
            if task != Task::Examine {
                jobs.forget_failures(&key);
            }
            jobs.tickets += 1;
            jobs.running
                .insert(jobs.tickets, Entry { key, task, status: None, cancel: cancel.clone(), fetching: None });
            jobs.tickets
        });
        let job =
            Self { node: node.clone(), model: model.clone(), task, ticket, cancel, progress: Progress::default() };
        if task == Task::Background {
            job.publish();
        }
        job
    }

    fn status(&self) -> DownloadStatus {
        let status = DownloadStatus::new(&self.node.0.profile.name, &self.model, self.progress.sample());
        DownloadStatus { shard: self.task == Task::Shard, ..status }
    }

    fn publish(&self) {
        let status = Some(self.status()).filter(|status| self.task != Task::Examine || status.total_bytes > 0);
        self.node.update(|state| state.files.jobs.running.get_mut(&self.ticket).map(|entry| entry.status = status));
    }

    pub fn mark_fetching(&self, repo: Option<String>) {
        self.node.peek(|state| state.files.jobs.running.get_mut(&self.ticket).map(|entry| entry.fetching = repo));
    }

    /// Waits for `work` and publishes its progress, unless it is cancelled or the node stops.
    pub async fn watch<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let mut work = pin!(work);
        let samples = async {
            loop {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                self.publish();
            }
        };
        tokio::select! {
            biased;
            result = &mut work => result,
            () = self.cancel.notified() => Err(Error::Cancelled(self.model.to_string())),
            () = self.node.leaving() => Err(self.node.stopping()),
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
        self.node.peek(|state| {
            let failed = &mut state.files.jobs.failed;
            failed.push((key_of(&self.model), status));
            failed.drain(..failed.len().saturating_sub(KEPT_FAILURES));
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.node.update(|state| state.files.jobs.running.remove(&self.ticket));
    }
}
