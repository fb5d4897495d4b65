//! Handing the descriptors of shared memory to the peers that were told how to ask for them.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::memory;
use super::socket::{self, Address, Sweeper};
use crate::MAX_RANKS;
use crate::key::random_bytes;
use crate::os::{self, PollSet};

/// Callers that have yet to ask. Beyond this the oldest is dropped.
const MAX_CALLERS: usize = 2 * MAX_RANKS;

/// Also keeps a lender that is out of descriptors from spinning.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

type Secret = [u8; 16];
type Objects = Mutex<Vec<(Secret, File)>>;

/// How to get an object. It is told to peers only over TLS or shared memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SharedId {
    pool: u64,
    /// Every process can see it, which is why there is a secret too.
    address: Address,
    secret: Secret,
}

impl SharedId {
    pub fn open(self, patience: Duration) -> io::Result<File> {
        if self.pool != memory::pool() {
            return Err(ErrorKind::NotFound.into());
        }
        let stream = self.address.connect(patience.max(RETRY_PAUSE))?;
        socket::expect_own_user(&stream)?;
        SockRef::from(&stream).send_with_flags(&self.secret, os::NO_SIGPIPE)?;
        socket::receive_file(&stream)
    }
}

/// Answers peers from a thread of its own until it is dropped. The memory lives on while it is mapped.
pub(crate) struct Lender {
    is_for_this_network: bool,
    objects: Arc<Objects>,
    server: Option<Server>,
}

impl Lender {
    /// Starts nothing before the first object. Say whether all borrowers are in this process's network namespace.
    pub fn new(is_for_this_network: bool) -> Self {
        Self { is_for_this_network, objects: Arc::default(), server: None }
    }

    pub fn lend(&mut self, file: File) -> io::Result<SharedId> {
        let server = self.server.take().map_or_else(|| Server::start(self), Ok)?;
        let address = self.server.insert(server).address;
        let secret = random_bytes().map_err(io::Error::other)?;
        self.objects.lock().unwrap_or_else(PoisonError::into_inner).push((secret, file));
        Ok(SharedId { pool: memory::pool(), address, secret })
    }
}

struct Server {
    address: Address,
    /// Shutting it down ends the thread.
    bell: UnixStream,
    thread: Option<JoinHandle<()>>,
    _sweeper: Option<Sweeper>,
}

impl Server {
    fn start(lender: &Lender) -> io::Result<Self> {
        let address = Address::new(lender.is_for_this_network)?;
        let ((listener, _sweeper), (bell, ear)) = (address.listen()?, UnixStream::pair()?);
        let objects = lender.objects.clone();
        let thread =
            thread::Builder::new().name("comm-lender".into()).spawn(move || serve(&listener, &ear, &objects))?;
        Ok(Self { address, bell, thread: Some(thread), _sweeper })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.bell.shutdown(std::net::Shutdown::Write);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(listener: &UnixListener, ear: &UnixStream, objects: &Objects) {
    let (mut callers, mut set) = (Vec::<UnixStream>::new(), PollSet::default());
    loop {
        set.clear();
        let own = [ear.as_raw_fd(), listener.as_raw_fd()];
        own.into_iter().chain(callers.iter().map(AsRawFd::as_raw_fd)).for_each(|fd| set.add(fd, true, false));
        set.wait(Duration::MAX);
        if set.ready().next() == Some(true) {
            return;
        }
        callers.retain(|caller| answer(caller, objects).is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        match listener.accept() {
            Ok((caller, _)) if socket::expect_own_user(&caller).and_then(|()| caller.set_nonblocking(true)).is_ok() => {
                callers.push(caller);
                callers.drain(..callers.len().saturating_sub(MAX_CALLERS));
            }
            Err(error) if error.kind() != ErrorKind::WouldBlock => thread::sleep(RETRY_PAUSE),
            _ => {}
        }
    }
}

/// A secret is sent in one call, and so arrives whole.
fn answer(mut caller: &UnixStream, objects: &Objects) -> io::Result<()> {
    let mut asked = Secret::default();
    caller.read_exact(&mut asked)?;
    let objects = objects.lock().unwrap_or_else(PoisonError::into_inner);
    let is_asked = |secret: &Secret| u128::from_ne_bytes(*secret) == u128::from_ne_bytes(asked);
    objects.iter().find(|(secret, _)| is_asked(secret)).map_or(Ok(()), |(_, file)| socket::send_file(caller, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn lend(lender: &mut Lender, bytes: usize) -> SharedId {
        let file = memory::create().unwrap();
        memory::reserve(&file, bytes).unwrap();
        lender.lend(file).unwrap()
    }

    /// Without an abstract address, this is what macOS does.
    #[test]
    fn each_object_goes_to_who_knows_its_secret_for_as_long_as_it_is_lent() {
        for is_for_this_network in [true, false] {
            let mut lender = Lender::new(is_for_this_network);
            let ids = [1 << 16, 1 << 17].map(|bytes| lend(&mut lender, bytes));
            let _silent = ids[0].address.connect(PATIENCE).unwrap();
            assert_eq!(ids.map(|id| id.open(PATIENCE).unwrap().metadata().unwrap().len()), [1 << 16, 1 << 17]);
            let guessed = SharedId { secret: Secret::default(), ..ids[0] };
            assert_eq!(guessed.open(PATIENCE).unwrap_err().kind(), ErrorKind::InvalidData);
            drop(lender);
            assert!(ids[0].open(RETRY_PAUSE).is_err());
        }
    }
}
