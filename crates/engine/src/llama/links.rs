//! A group's links as the transport of ggml's RPC back end.

use crate::Error;
use crate::figures::Meter;
use pyrosome_comm::Group;
use pyrosome_ggml::{Links, Rpc};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const RPC: u16 = 4;
/// An idle follower just waits again. The links' heartbeats tell it when the leader is gone.
const IDLE_WAIT: Duration = Duration::from_secs(60);

/// Reports why the rank cannot go on. The process ends after it.
pub(crate) type FatalHandler = Box<dyn Fn(Error) + Send + Sync>;

/// The leader has a thread per follower. One that waits keeps the others out, which only delays them: followers never
/// wait for each other, and the loss of any of them ends the wait.
pub(super) struct GroupLinks {
    group: Mutex<Group>,
    on_fatal: FatalHandler,
    meter: Meter,
    /// When a follower was last given something to do.
    busy_since: Mutex<Option<Instant>>,
}

impl GroupLinks {
    pub fn install(group: Group, meter: Meter, on_fatal: FatalHandler) -> Result<(&'static Self, Rpc), Error> {
        let links: &Self =
            Box::leak(Box::new(Self { group: Mutex::new(group), on_fatal, meter, busy_since: Mutex::default() }));
        Ok((links, Rpc::over(links).ok_or(Error::Plan)?))
    }

    pub fn check(&self) -> Result<(), Error> {
        Ok(self.group().check()?)
    }

    fn group(&self) -> MutexGuard<'_, Group> {
        self.group.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The group stays locked while the process ends, so that only one thread ends it.
    fn or_exit<T>(&self, work: impl FnOnce(&mut Group) -> Result<T, pyrosome_comm::Error>) -> T {
        let mut group = self.group();
        work(&mut group).unwrap_or_else(|error| {
            (self.on_fatal)(error.into());
            pyrosome_ggml::exit(1)
        })
    }
}

impl Links for GroupLinks {
    fn send(&self, peer: usize, message: &[u8]) {
        self.or_exit(|group| group.send(peer, RPC, message));
        // One tensor may take minutes over a slow link.
        self.meter.watchdog.note_progress();
    }

    fn receive(&self, peer: usize) -> Vec<u8> {
        self.or_exit(|group| {
            if group.rank() == 0 {
                let (start, message) = (Instant::now(), group.receive(peer, RPC));
                self.meter.update(|figures| figures.work.waiting += start.elapsed());
                return message;
            }
            let mut busy_since = self.busy_since.lock().unwrap_or_else(PoisonError::into_inner);
            let busy = busy_since.map_or(Duration::ZERO, |since| since.elapsed());
            self.meter.update(|figures| figures.work.computing += busy);
            loop {
                if let Some(message) = group.receive_within(peer, RPC, IDLE_WAIT)? {
                    *busy_since = Some(Instant::now());
                    return Ok(message);
                }
            }
        })
    }
}
