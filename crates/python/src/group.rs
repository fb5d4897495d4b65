//! A group that Python threads share: waits release the GIL and heed signals.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyrosome_comm::{self as comm, Bootstrap, Error};

use crate::error::{OrRaise, bad_input, exception};

thread_local! {
    /// Signal handlers run in the middle of a wait, on the thread that holds the group.
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value of something that can be used once.
pub fn take<T>(py: Python<'_>, slot: &Mutex<Option<T>>) -> PyResult<T> {
    lock(slot).take().ok_or_else(|| bad_input(py, "this call has already ended; start a new one"))
}

/// The reasons to stop waiting.
#[derive(Default)]
struct Interruption {
    closing: AtomicBool,
    raised: Mutex<Option<PyErr>>,
}

impl Interruption {
    fn is_due(&self) -> bool {
        if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
            *lock(&self.raised) = Some(raised);
            return true;
        }
        self.closing.load(Ordering::SeqCst)
    }
}

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Group {
    group: Mutex<Option<comm::Group>>,
    interruption: Arc<Interruption>,
    process: u32,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Invitation {
    invitation: Mutex<Option<comm::Invitation>>,
    #[pyo3(get)]
    secret: Py<PyBytes>,
}

impl Group {
    fn new(mut group: comm::Group) -> Self {
        let interruption = Arc::<Interruption>::default();
        let watched = Arc::clone(&interruption);
        group.set_interrupt(move || watched.is_due());
        let (rank, size) = (group.rank(), group.size());
        Self { group: Mutex::new(Some(group)), interruption, process: std::process::id(), rank, size }
    }

    /// Runs `work` without the GIL.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut comm::Group) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let fail = |message| exception(py, "Error", message, None);
        if self.is_inherited() {
            return Err(fail("a buffer cannot be used after a fork; create it in the process that uses it"));
        }
        if IN_CALL.replace(true) {
            return Err(fail("a signal handler cannot use a buffer during a wait; it may only destroy it"));
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| py.detach(|| lock(&self.group).as_mut().map(work))));
        IN_CALL.set(false);
        // Or `close` would take a panic for a call in progress, and never leave the group.
        self.group.clear_poison();
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        let closing = self.interruption.closing.load(Ordering::SeqCst);
        if closing {
            self.close(py);
        }
        if let Some(raised) = lock(&self.interruption.raised).take() {
            return Err(raised);
        }
        match outcome {
            Some(outcome) if outcome.is_ok() || !closing => outcome.or_raise(py),
            _ => Err(fail("this buffer has been destroyed; create a new one")),
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn connect(
        py: Python<'_>,
        rank: usize,
        size: usize,
        timeout: Duration,
        masking: bool,
        all_gather: Py<PyAny>,
    ) -> PyResult<Self> {
        let mut bootstrap = Bootstrap::new(rank, size);
        bootstrap.timeout = timeout;
        bootstrap.masking = masking;
        let mut raised = None;
        let group = py.detach(|| {
            bootstrap.connect(|part| {
                Python::attach(|py| all_gather.call1(py, (PyBytes::new(py, part),))?.extract(py))
                    .map_err(|error: PyErr| raised.insert(error).to_string())
            })
        });
        raised.map_or_else(|| group.or_raise(py).map(Self::new), Err)
    }

    #[staticmethod]
    fn rejoin(py: Python<'_>, secret: &[u8]) -> PyResult<Self> {
        py.detach(|| comm::Group::rejoin(secret)).or_raise(py).map(Self::new)
    }

    fn invite(&self, py: Python<'_>, rank: usize) -> PyResult<Invitation> {
        let invitation = self.with(py, |group| group.invite(rank))?;
        let secret = PyBytes::new(py, invitation.bytes()).unbind();
        Ok(Invitation { invitation: Mutex::new(Some(invitation)), secret })
    }

    fn admit(&self, py: Python<'_>, invitation: &Invitation) -> PyResult<()> {
        let invitation = take(py, &invitation.invitation)?;
        self.with(py, |group| group.admit(invitation))
    }

    /// Each peer, with its transport and the reason for any fallback.
    fn links(&self, py: Python<'_>) -> PyResult<Vec<(usize, String, Option<String>)>> {
        let links = self.with(py, |group| Ok(group.links()))?;
        Ok(links.into_iter().map(|link| (link.peer, link.transport.to_string(), link.fallback_reason)).collect())
    }

    fn hosts(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with(py, |group| Ok(group.hosts()))
    }

    fn waited_nanoseconds(&self, py: Python<'_>) -> PyResult<Vec<u128>> {
        self.with(py, |group| Ok(group.waited().iter().map(Duration::as_nanos).collect()))
    }

    fn mask_reasons(&self, py: Python<'_>) -> PyResult<Vec<Option<String>>> {
        self.with(py, |group| Ok((0..group.size()).map(|rank| group.mask_reason(rank)).collect()))
    }

    fn set_masked(&self, py: Python<'_>, rank: usize, masked: bool) -> PyResult<()> {
        self.with(py, |group| group.set_masked(rank, masked))
    }

    fn clear_masks(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |group| {
            group.clear_masks();
            Ok(())
        })
    }

    /// Leaves the group. A call in progress is interrupted, and leaves it as it ends.
    fn close(&self, py: Python<'_>) {
        self.interruption.closing.store(true, Ordering::SeqCst);
        let Some(group) = self.group.try_lock().ok().and_then(|mut group| group.take()) else { return };
        if self.is_inherited() {
            // The links are the parent's, and its service thread does not exist here.
            std::mem::forget(group);
        } else {
            py.detach(|| drop(group));
        }
    }
}
