//! Tasks, threads, the wall clock and chance. A simulation replaces them for the tasks of one node, as it pauses
//! Tokio's clock. So a node's code gets them only here, and each of its `select!`s is `biased`.

use futures_util::future::BoxFuture;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio_util::sync::{CancellationToken, DropGuard};

pub trait Simulation: Send + Sync {
    fn spawn(&self, task: BoxFuture<'static, ()>);
    /// How long the next piece of blocking work takes.
    fn blocking_time(&self) -> Duration;
    fn clock(&self) -> u64;
    fn random(&self) -> u64;
}

tokio::task_local! {
    pub static SIMULATION: Arc<dyn Simulation>;
}

pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    match SIMULATION.try_get() {
        Ok(simulation) => simulation.spawn(Box::pin(task)),
        Err(_) => drop(tokio::spawn(task)),
    }
}

/// The task ends when the guard is dropped.
pub fn spawn_scoped(task: impl Future<Output = ()> + Send + 'static) -> DropGuard {
    let token = CancellationToken::new();
    let task = token.clone().run_until_cancelled_owned(task);
    spawn(async { _ = task.await });
    token.drop_guard()
}

/// Runs work to its end even if nobody waits for it any more.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, result) = tokio::sync::oneshot::channel();
    spawn(async { _ = sender.send(work.await) });
    result.await.unwrap_or_else(|_| std::panic::resume_unwind(Box::new("a task has ended without its result")))
}

/// Runs work that reads the disk or computes for long, so that it does not hold up tokens and heartbeats.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if let Ok(time) = SIMULATION.try_with(|simulation| simulation.blocking_time()) {
        tokio::time::sleep(time).await;
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

/// Microseconds since 1970.
pub fn clock() -> u64 {
    let real = || SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64);
    SIMULATION.try_with(|simulation| simulation.clock()).unwrap_or_else(|_| real())
}

/// For ids. The system's random numbers key the hash.
pub fn random() -> u64 {
    SIMULATION.try_with(|simulation| simulation.random()).unwrap_or_else(|_| RandomState::new().hash_one(()))
}

/// Locks shared state that stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
