//! The side that lacks the files. It goes on from another peer when one fails.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::{Frame, Item, Kind, Peer, QUEUED_CHUNKS, Request, Stream, malformed};
use crate::hash::{CHUNK, of_chunk};
use crate::manifest::Index;
use crate::partial::Partial;
use crate::{Activity, Error, ModelName, Progress, Store};

/// A peer that fails this often in a row without sending a chunk is given up.
const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(300);
/// How long a live sender may work before its first answer, for which it may hash a whole model, and between later ones.
const FIRST_WAIT: Duration = Duration::from_secs(6 * 3600);
const LATER_WAIT: Duration = Duration::from_secs(300);
/// For what is held in memory: an index, or a tokenizer's file.
const MAX_SMALL_BYTES: u64 = 512 << 20;

enum ReceiveError {
    /// Another try may work.
    Link(io::Error),
    /// Another peer may work.
    Refused(String),
    Own(Error),
}

impl From<io::Error> for ReceiveError {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
}

pub(crate) struct Receiver<'a> {
    store: &'a Store,
    model: &'a ModelName,
    weights: Option<String>,
    /// The best first, each with its failures in a row.
    peers: VecDeque<(Peer, u32)>,
    /// To the first of them.
    connection: Option<Box<dyn Stream>>,
    progress: &'a Progress,
}

impl<'a> Receiver<'a> {
    /// Without `weights`, the first index fixes them.
    pub(crate) fn new(
        store: &'a Store,
        model: &'a ModelName,
        weights: Option<String>,
        peers: Vec<Peer>,
        progress: &'a Progress,
    ) -> Self {
        let peers = peers.into_iter().map(|peer| (peer, 0)).collect();
        Self { store, model, weights, peers, connection: None, progress }
    }

    pub(crate) fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    fn failure(&self, cause: String) -> Error {
        Error::Peer { model: self.model.to_string(), cause }
    }

    /// Its file names and hashes are safe to use as paths.
    pub(crate) fn index(&mut self) -> Result<Index, Error> {
        let index = serde_json::from_slice::<Index>(&self.bytes(&Item::Index)?).map_err(|error| error.to_string());
        let index = index.and_then(|index| index.flaw().map_or(Ok(index), Err));
        let index = index.map_err(|flaw| self.failure(format!("its list of files is unusable: {flaw}")))?;
        self.weights.get_or_insert_with(|| index.content().weights);
        Ok(index)
    }

    pub(crate) fn bytes(&mut self, item: &Item) -> Result<Vec<u8>, Error> {
        self.persist(|receiver| {
            let mut all = Vec::new();
            let append = |_, bytes: &[u8], _| {
                all.extend_from_slice(bytes);
                Ok(())
            };
            receiver.request(item, std::iter::once(0..u64::MAX).collect(), 0..MAX_SMALL_BYTES, append)?;
            Ok(all)
        })
    }

    /// Gets the missing chunks. `hashes` are the published ones, if the item is a file.
    pub(crate) fn fill(&mut self, item: &Item, partial: &mut Partial, hashes: Option<&[u64]>) -> Result<(), Error> {
        let (progress, size) = (self.progress, partial.size());
        if partial.filled() == size {
            return Ok(());
        }
        self.persist(|receiver| {
            let before = partial.filled();
            let chunks =
                partial.gaps(&(0..size)).iter().map(|gap| gap.start / CHUNK..gap.end.div_ceil(CHUNK)).collect();
            let result = receiver.request(item, chunks, size..size + 1, |chunk, bytes, hash| {
                if hashes.is_some_and(|hashes| hashes[chunk] != hash) {
                    return Err(ReceiveError::Refused("its file is not the one that was listed".to_owned()));
                }
                partial.put(chunk, bytes, hash).and_then(|new| progress.advance(new)).map_err(ReceiveError::Own)
            });
            if partial.filled() > before {
                receiver.peers[0].1 = 0;
            }
            result
        })
    }

    /// Repeats `attempt`, on one peer after another, until it works or none is left.
    fn persist<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, ReceiveError>) -> Result<T, Error> {
        let mut last = "no node that is up holds all of it".to_owned();
        while let Some((peer, failures)) = self.peers.front() {
            std::thread::sleep(PAUSE * *failures);
            self.progress.go_on()?;
            self.progress.turn_to(Activity::Peer(peer.name.clone()));
            let (cause, is_final) = match attempt(self) {
                Ok(result) => {
                    self.peers[0].1 = 0;
                    return Ok(result);
                }
                Err(ReceiveError::Own(error)) => return Err(error),
                Err(ReceiveError::Refused(cause)) => (cause, true),
                Err(ReceiveError::Link(error)) => (describe(&error), false),
            };
            self.connection = None;
            if let Some((peer, failures)) = self.peers.pop_front() {
                last = format!("from node {}, {cause}", peer.name);
                self.peers.extend((!is_final && failures + 1 < ATTEMPTS).then_some((peer, failures + 1)));
            }
        }
        Err(self.failure(last))
    }

    /// One request to the first peer. Another thread checks each chunk and hands it to `sink` with its number and hash.
    fn request(
        &mut self,
        item: &Item,
        chunks: Vec<Range<u64>>,
        sizes: Range<u64>,
        mut sink: impl FnMut(usize, &[u8], u64) -> Result<(), ReceiveError> + Send,
    ) -> Result<(), ReceiveError> {
        let mut stream = self.connection.take().map_or_else(|| (self.peers[0].0.connect)(), Ok)?;
        let request = Request { model: self.model.clone(), weights: self.weights.clone(), item: item.clone(), chunks };
        let bytes = serde_json::to_vec(&request).map_err(io::Error::from)?;
        Frame { kind: Kind::Request, number: 0, bytes }.write(&mut stream)?;
        let size = self.next(&mut stream, Kind::Size, Vec::new())?.number;
        if !sizes.contains(&size) {
            return Err(ReceiveError::Refused(format!("it offers a file of another size, {size} bytes")));
        }
        let ((frames, queue), (spent, spare)) = (mpsc::sync_channel::<(u64, Frame)>(QUEUED_CHUNKS), mpsc::channel());
        let keep = move || {
            for (chunk, Frame { number, bytes, .. }) in queue {
                if bytes.len() as u64 != CHUNK.min(size - chunk * CHUNK) || of_chunk(&bytes) != number {
                    return Err(io::Error::other("a chunk arrived damaged").into());
                }
                sink(chunk as usize, &bytes, number)?;
                let _ = spent.send(bytes);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let keeper = std::thread::Builder::new().spawn_scoped(scope, keep)?;
            let mut wanted = request.chunks.iter().flat_map(|range| range.start..range.end.min(size.div_ceil(CHUNK)));
            let received = wanted.try_for_each(|chunk| {
                let frame = self.next(&mut stream, Kind::Chunk, spare.try_recv().unwrap_or_default())?;
                self.store.0.from_peers.fetch_add(frame.bytes.len() as u64, Ordering::Relaxed);
                // The keeper ends early only with an error of its own, which comes first.
                frames.send((chunk, frame)).map_err(|_| ReceiveError::from(malformed()))
            });
            drop(frames);
            keeper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(received)
        })?;
        self.next(&mut stream, Kind::End, Vec::new())?;
        self.connection = Some(stream);
        Ok(())
    }

    fn next(&self, stream: &mut dyn Stream, kind: Kind, mut buffer: Vec<u8>) -> Result<Frame, ReceiveError> {
        let deadline = Instant::now() + if kind == Kind::Size { FIRST_WAIT } else { LATER_WAIT };
        loop {
            self.progress.go_on().map_err(ReceiveError::Own)?;
            let frame = Frame::read(stream, buffer)?;
            match frame.kind {
                Kind::Wait if Instant::now() > deadline => {
                    return Err(ReceiveError::Refused("its disk has stalled".into()));
                }
                Kind::Wait => buffer = frame.bytes,
                Kind::Refusal => return Err(ReceiveError::Refused(String::from_utf8_lossy(&frame.bytes).into_owned())),
                other if other == kind => return Ok(frame),
                _ => return Err(malformed().into()),
            }
        }
    }
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => "the connection closed".to_owned(),
        ErrorKind::WouldBlock => "nothing more arrives".to_owned(),
        _ => error.to_string(),
    }
}
