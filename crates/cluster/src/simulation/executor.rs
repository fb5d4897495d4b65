//! Runs the tasks of many processes on one thread, in an order that only the seed decides.
//!
//! Tokio wakes the waiters of a channel in an order of its own. So wakes are gathered into a set, and that is shuffled.

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use pyrosome_mesh::{SIMULATION, Simulation, lock};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use tokio::time::Instant;

/// In microseconds since 1970.
const FIRST_CLOCK: u64 = 1_800_000_000_000_000;
/// More polls than this at one instant are a loop that never waits.
const MAX_POLLS_AT_ONCE: usize = 2_000_000;

thread_local! {
    /// The process whose task is being polled, for the log.
    pub static CURRENT: RefCell<Option<Arc<Process>>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Ready(Mutex<BTreeSet<u64>>, AtomicWaker);

struct TaskWaker(u64, Arc<Ready>);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        lock(&self.1.0).insert(self.0);
        self.1.1.wake();
    }
}

struct Task {
    process: Arc<Process>,
    future: BoxFuture<'static, ()>,
    waker: Waker,
}

pub struct Executor {
    pub started: Instant,
    random: Mutex<fastrand::Rng>,
    ready: Arc<Ready>,
    /// With the last id given out.
    tasks: Mutex<(u64, BTreeMap<u64, Task>)>,
    /// A hash of which task was polled when.
    trace: Mutex<u64>,
}

impl Executor {
    pub fn new(seed: u64) -> Arc<Self> {
        let (random, (ready, tasks, trace)) = (Mutex::new(fastrand::Rng::with_seed(seed)), Default::default());
        Arc::new(Self { started: Instant::now(), random, ready, tasks, trace })
    }

    pub fn below(&self, bound: usize) -> usize {
        lock(&self.random).u64(..bound as u64) as usize
    }

    pub fn millis(&self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(lock(&self.random).u64(range))
    }

    pub fn trace(&self) -> u64 {
        *lock(&self.trace)
    }

    pub fn process(self: &Arc<Self>, name: String) -> Arc<Process> {
        Arc::new_cyclic(|own| Process { name, own: own.clone(), executor: self.clone(), state: Mutex::default() })
    }

    /// Runs tasks until `main` ends, and then drops them all.
    pub async fn run<T>(&self, main: impl Future<Output = T>) -> T {
        let (mut main, waker) = (pin!(main), Waker::from(Arc::new(TaskWaker(0, self.ready.clone()))));
        waker.wake_by_ref();
        let poll = poll_fn(|context| {
            let (now, mut polls) = (self.started.elapsed().as_millis() as u64, 0);
            loop {
                let mut batch = Vec::from_iter(std::mem::take(&mut *lock(&self.ready.0)));
                if batch.is_empty() {
                    self.ready.1.register(context.waker());
                    return Poll::Pending;
                }
                lock(&self.random).shuffle(&mut batch);
                polls += batch.len();
                assert!(polls < MAX_POLLS_AT_ONCE, "some tasks wake each other for ever");
                for id in batch {
                    let mut trace = lock(&self.trace);
                    *trace = (*trace ^ id ^ now << 32).wrapping_mul(0x100_0000_01b3).rotate_left(5);
                    drop(trace);
                    if id != 0 {
                        self.poll(id);
                    } else if let Poll::Ready(result) = main.as_mut().poll(&mut Context::from_waker(&waker)) {
                        return Poll::Ready(result);
                    }
                }
            }
        });
        let result = tokio::task::unconstrained(poll).await;
        self.drop_tasks(|_| true);
        result
    }

    fn poll(&self, id: u64) {
        let Some(mut task) = lock(&self.tasks).1.remove(&id) else { return };
        if task.process.is_frozen() {
            lock(&task.process.state).missed.push(task.waker.clone());
        } else {
            CURRENT.set(Some(task.process.clone()));
            let is_done = task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_ready();
            CURRENT.set(None);
            if is_done || task.process.is_dead() {
                return;
            }
        }
        lock(&self.tasks).1.insert(id, task);
    }

    fn drop_tasks(&self, is_chosen: impl Fn(&Process) -> bool) {
        let chosen: Vec<_> = lock(&self.tasks).1.extract_if(.., |_, task| is_chosen(&task.process)).collect();
        chosen.iter().for_each(|(_, task)| lock(&task.process.state).is_dead = true);
    }
}

#[derive(Default)]
pub struct ProcessState {
    is_dead: bool,
    is_frozen: bool,
    /// Of the tasks that were woken while it was frozen.
    missed: Vec<Waker>,
    pub disk_time: Duration,
    pub clock_error: i64,
}

pub struct Process {
    pub name: String,
    own: std::sync::Weak<Self>,
    pub executor: Arc<Executor>,
    pub state: Mutex<ProcessState>,
}

impl Process {
    pub fn is_dead(&self) -> bool {
        lock(&self.state).is_dead
    }

    pub fn is_frozen(&self) -> bool {
        lock(&self.state).is_frozen
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        let mut state = lock(&self.state);
        state.is_frozen = is_frozen;
        state.missed.drain(..).for_each(Waker::wake);
    }

    pub fn kill(&self) {
        if !std::mem::replace(&mut lock(&self.state).is_dead, true) {
            self.executor.drop_tasks(|process| std::ptr::eq(process, self));
        }
    }

    /// `None` if the process dies first.
    pub fn run<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (sender, result) = tokio::sync::oneshot::channel();
        self.spawn(Box::pin(async { _ = sender.send(work.await) }));
        async { result.await.ok() }
    }
}

impl Simulation for Process {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let Some(process) = self.own.upgrade().filter(|process| !process.is_dead()) else { return };
        let future = Box::pin(SIMULATION.scope(process.clone(), task));
        let (last_id, tasks) = &mut *lock(&self.executor.tasks);
        *last_id += 1;
        let waker = Waker::from(Arc::new(TaskWaker(*last_id, self.executor.ready.clone())));
        waker.wake_by_ref();
        tasks.insert(*last_id, Task { process, future, waker });
    }

    fn blocking_time(&self) -> Duration {
        lock(&self.state).disk_time
    }

    fn clock(&self) -> u64 {
        let true_time = FIRST_CLOCK + self.executor.started.elapsed().as_micros() as u64;
        true_time.saturating_add_signed(lock(&self.state).clock_error)
    }

    fn random(&self) -> u64 {
        lock(&self.executor.random).u64(..)
    }
}
