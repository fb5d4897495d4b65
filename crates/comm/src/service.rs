//! The one thread that keeps a rank alive and its transfers moving while the caller computes.
//!
//! It sleeps on the control connections and on unfinished transfers only, so small messages never wake it.

use std::io::{Read, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::Error;
use crate::endpoint::Endpoint;
use crate::os::PollSet;

struct Shared {
    endpoint: Mutex<Endpoint>,
    /// The two ends of the thread's alarm. Both outlive the thread, so that ringing never meets a closed socket.
    bell: Option<(UnixStream, UnixStream)>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Endpoint> {
        self.endpoint.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        if let Some((ringer, _)) = &self.bell {
            // A full socket has been rung already.
            let _ = (&*ringer).write(&[0]);
        }
    }

    fn serve(&self) {
        let Some((_, bell)) = &self.bell else { return };
        let mut set = PollSet::default();
        loop {
            let Some(limit) = self.lock().serve(&mut set) else { return };
            set.add(bell.as_raw_fd(), true, false);
            set.wait(limit);
            if set.ready().last() == Some(true) {
                // Rings that this leaves unread only cause another round.
                let _ = (&*bell).read(&mut [0; 256]);
            }
        }
    }
}

/// An endpoint together with its thread. Dropping it leaves the group in good order.
pub(crate) struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn solo() -> Self {
        Self { shared: Arc::new(Shared { endpoint: Mutex::new(Endpoint::solo()), bell: None }), thread: None }
    }

    pub fn start(endpoint: Endpoint) -> Result<Self, Error> {
        let bell = UnixStream::pair()
            .and_then(|(ringer, bell)| {
                ringer.set_nonblocking(true).and(bell.set_nonblocking(true)).map(|()| (ringer, bell))
            })
            .map_err(Error::system("create a socket pair"))?;
        let shared = Arc::new(Shared { endpoint: Mutex::new(endpoint), bell: Some(bell) });
        let for_thread = shared.clone();
        let thread = thread::Builder::new().name("comm-service".into()).spawn(move || for_thread.serve());
        Ok(Self { shared, thread: Some(thread.map_err(Error::system("start a thread"))?) })
    }

    /// Takes the endpoint for one operation.
    pub fn turn(&self) -> Turn<'_> {
        Turn { endpoint: self.shared.lock(), handover: Handover { shared: &self.shared, needed: false } }
    }

    /// Makes the thread look again at what it should sleep on.
    pub fn wake(&self) {
        self.shared.ring();
    }

    /// Looks at the endpoint without moving anything.
    pub fn inspect<T>(&self, look: impl FnOnce(&Endpoint) -> T) -> T {
        look(&self.shared.lock())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.shared.lock().leave();
            self.shared.ring();
            // A panic of the thread has been printed, and there is nothing left for it to spoil.
            let _ = thread.join();
        }
    }
}

/// The caller's hold on the endpoint. When it ends, the thread takes over whatever is unfinished.
pub(crate) struct Turn<'a> {
    // Fields drop in this order, so the thread wakes to an open lock.
    endpoint: MutexGuard<'a, Endpoint>,
    handover: Handover<'a>,
}

struct Handover<'a> {
    shared: &'a Shared,
    needed: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.handover.needed = self.endpoint.needs_service();
    }
}

impl Drop for Handover<'_> {
    fn drop(&mut self) {
        if self.needed {
            self.shared.ring();
        }
    }
}

impl Deref for Turn<'_> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}
