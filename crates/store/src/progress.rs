//! How far a transfer is, and the thread of its own on which it runs.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use crate::{Error, lock};

/// Speed is the mean over this long.
const WINDOW: Duration = Duration::from_secs(5);
const SHORTEST_WINDOW: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Activity {
    /// Nothing moves yet.
    #[default]
    Waiting,
    /// Hashing what is on this disk.
    Checking,
    Hub,
    /// With the name of the node that sends.
    Peer(String),
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub activity: Activity,
    /// Bytes, over all the files. Those of earlier attempts count.
    pub done: u64,
    pub total: u64,
    pub bytes_per_s: Option<f64>,
}

#[derive(Default)]
struct Meter {
    sample: Sample,
    /// The bytes of this attempt.
    moved: u64,
    history: VecDeque<(Instant, u64)>,
}

/// Shared between one piece of work and those who watch it.
#[derive(Clone, Default)]
pub struct Progress {
    meter: Arc<Mutex<Meter>>,
    cancelled: watch::Sender<bool>,
}

/// Cancels the work when the future that waits for it is dropped.
struct CancelOnDrop<'p>(Option<&'p Progress>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(progress) = self.0 {
            progress.cancel();
        }
    }
}

impl Progress {
    pub fn sample(&self) -> Sample {
        let (mut meter, now) = (lock(&self.meter), Instant::now());
        while meter.history.get(1).is_some_and(|(time, _)| now - *time > WINDOW) {
            meter.history.pop_front();
        }
        let moved = meter.moved;
        let start = meter.history.front().filter(|(time, _)| now - *time >= SHORTEST_WINDOW);
        let bytes_per_s = start.map(|(time, before)| (moved - before) as f64 / (now - *time).as_secs_f64());
        if meter.history.back().is_some_and(|(time, _)| now - *time >= SHORTEST_WINDOW) {
            meter.history.push_back((now, moved));
        }
        Sample { bytes_per_s, ..meter.sample.clone() }
    }

    /// The bytes that this attempt has read or received.
    pub fn moved(&self) -> u64 {
        lock(&self.meter).moved
    }

    pub(crate) fn turn_to(&self, activity: Activity) {
        let mut meter = lock(&self.meter);
        if meter.sample.activity != activity {
            meter.sample.activity = activity;
            meter.history = [(Instant::now(), meter.moved)].into();
        }
    }

    /// Sets the figures without counting towards the speed.
    pub(crate) fn set(&self, done: u64, total: u64) {
        let sample = &mut lock(&self.meter).sample;
        (sample.done, sample.total) = (done.min(total), total);
    }

    /// Fails once the work is cancelled.
    pub(crate) fn advance(&self, bytes: u64) -> Result<(), Error> {
        let mut meter = lock(&self.meter);
        meter.moved += bytes;
        meter.sample.done = meter.sample.total.min(meter.sample.done + bytes);
        self.go_on()
    }

    pub fn cancel(&self) {
        self.cancelled.send_replace(true);
    }

    pub(crate) fn go_on(&self) -> Result<(), Error> {
        if *self.cancelled.borrow() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Runs `work` on a thread of its own, so that disks, hashes and encryption never hold up the caller's other tasks.
    pub(crate) async fn apart<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let ((sender, result), progress, mut guard) = (oneshot::channel(), self.clone(), CancelOnDrop(Some(self)));
        std::thread::Builder::new().spawn(move || _ = sender.send(work(&progress))).map_err(Error::Thread)?;
        let result = result.await;
        guard.0 = None;
        result.map_err(|_| Error::Thread(std::io::Error::other("it panicked")))?
    }

    pub(crate) fn runtime(&self) -> Result<Runtime, Error> {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Thread)?;
        Ok(Runtime { tokio: Some(tokio), cancelled: self.cancelled.subscribe() })
    }
}

/// Drives requests on the thread of one piece of work.
pub(crate) struct Runtime {
    tokio: Option<tokio::runtime::Runtime>,
    cancelled: watch::Receiver<bool>,
}

impl Runtime {
    /// Returns when `work` has ended or is cancelled.
    pub(crate) fn block_on<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let mut cancelled = self.cancelled.clone();
        self.tokio.as_ref().ok_or(Error::Cancelled)?.block_on(async {
            tokio::select! {
                result = work => result,
                _ = cancelled.wait_for(|&cancelled| cancelled) => Err(Error::Cancelled),
            }
        })
    }
}

impl Drop for Runtime {
    /// It does not wait for a name lookup, which cannot be interrupted.
    fn drop(&mut self) {
        if let Some(tokio) = self.tokio.take() {
            tokio.shutdown_background();
        }
    }
}
