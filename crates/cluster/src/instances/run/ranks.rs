//! An owner's connections to the hosts of an instance's ranks.

use crate::instances::host::{HostRank, ToHost};
use pyrosome_engine::runner::{Blame, FromRunner};
use pyrosome_mesh::{Caller, Channel, HEARTBEAT, Writer, spawn_scoped};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::sync::DropGuard;

const QUEUED_MESSAGES: usize = 256;

/// Why a run ended, and the rank at fault if that is known.
pub(super) struct Fault {
    pub rank: Option<usize>,
    pub cause: String,
    pub blame: Blame,
}

pub(super) struct Ranks {
    names: Vec<String>,
    writers: Vec<Writer<ToHost>>,
    /// Everything but heartbeats. A lost host appears as a failure of its rank.
    inbox: mpsc::Receiver<(usize, FromRunner)>,
    _readers: Vec<DropGuard>,
    /// Whether the hosts listen yet. Until its runner does, a host takes any message for a hang-up.
    listening: Vec<bool>,
    next_heartbeat: Instant,
}

impl Ranks {
    pub fn new(hosts: Vec<Caller<HostRank>>, names: Vec<String>) -> Self {
        let (sender, inbox) = mpsc::channel(QUEUED_MESSAGES);
        let (mut writers, mut readers) = (Vec::new(), Vec::new());
        for (rank, Channel { mut reader, writer }) in hosts.into_iter().map(|host| host.channel).enumerate() {
            writers.push(writer);
            let sender = sender.clone();
            readers.push(spawn_scoped(async move {
                let mut explained = false;
                let error = loop {
                    match reader.reply().await.and_then(|reply| reply.map_err(std::io::Error::other)) {
                        Ok(message) => {
                            explained |= matches!(message, FromRunner::Failed { .. });
                            let _ = sender.send((rank, message)).await;
                        }
                        Err(error) => break error,
                    }
                };
                if !explained {
                    let message = format!("the node was lost ({error})");
                    let _ = sender.send((rank, FromRunner::Failed { message, blame: Blame::Absence })).await;
                }
            }));
        }
        let (listening, next_heartbeat) = (vec![false; names.len()], Instant::now());
        Self { listening, names, writers, inbox, _readers: readers, next_heartbeat }
    }

    /// A host that cannot be written to is lost, which its reader reports.
    pub async fn send(&mut self, rank: usize, message: &ToHost) {
        let _ = self.writers[rank].send(message).await;
    }

    /// The next message, or `None` when it is time for `beat`. Loses nothing if it is cancelled.
    pub async fn receive(&mut self) -> Option<(usize, FromRunner)> {
        tokio::select! {
            biased;
            () = sleep_until(self.next_heartbeat) => None,
            Some((rank, message)) = self.inbox.recv() => {
                self.listening[rank] = true;
                Some((rank, message))
            }
        }
    }

    /// Tells the hosts that the instance is still wanted.
    pub async fn beat(&mut self) {
        self.next_heartbeat = Instant::now() + HEARTBEAT / 2;
        for rank in 0..self.writers.len() {
            if self.listening[rank] {
                self.send(rank, &ToHost::Alive).await;
            }
        }
    }

    /// The cause of a failure. A rank that only saw another one fail waits a moment for that one's own story.
    pub async fn explain(&mut self, mut rank: usize, mut message: String, mut blame: Blame) -> Fault {
        let deadline = Instant::now() + HEARTBEAT / 2;
        while blame == Blame::Peer
            && let Ok(Some((other, report))) = timeout_at(deadline, self.inbox.recv()).await
        {
            if let FromRunner::Failed { message: cause, blame: better } = report
                && better != Blame::Peer
            {
                (rank, message, blame) = (other, cause, better);
            }
        }
        Fault { rank: Some(rank), cause: format!("rank {rank} on node {}: {message}", self.names[rank]), blame }
    }

    /// Hangs up, and waits a little for the hosts to do so too, which they do once their runners are gone or kept.
    pub async fn close(mut self) {
        futures_util::future::join_all(self.writers.iter_mut().map(Writer::close)).await;
        let _ = timeout(3 * HEARTBEAT, async { while self.inbox.recv().await.is_some() {} }).await;
    }
}
