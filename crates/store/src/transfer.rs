//! Brings one file from the hub to disk: resumed, in parallel ranges, and verified.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{try_join, try_join_all};
use reqwest::StatusCode;
use ring::digest::Context;
use tokio::sync::{Mutex, watch};

use crate::hash::{self, CHUNK};
use crate::hub::{Repository, first_byte};
use crate::manifest::StoredFile;
use crate::partial::Partial;
use crate::retry::{Failure, Retries};
use crate::{Activity, Error, Progress};

const CONNECTIONS: usize = 6;
/// Each range is a request, and hubs limit those.
const SEGMENT_BYTES: Range<u64> = 16 << 20..256 << 20;

pub(crate) struct Transfer<'a> {
    pub repository: &'a Repository,
    pub revision: &'a str,
    pub name: &'a str,
    pub file: &'a StoredFile,
    pub progress: &'a Progress,
    /// Counts the bytes that the hub sends.
    pub received: &'a AtomicU64,
}

/// What the connections of one pass over the file share.
struct Pass<'p> {
    partial: RefCell<&'p mut Partial>,
    next_segment: Cell<u64>,
    /// Held for a request until the hub has shown that it sends ranges, and for as long as it sends the whole file.
    turn: Mutex<()>,
    sends_ranges: Cell<bool>,
    /// The file has no gap before this byte.
    solid: watch::Sender<u64>,
}

impl Pass<'_> {
    fn first_gap(&self, range: &Range<u64>) -> Option<Range<u64>> {
        self.partial.borrow().gaps(range).into_iter().next()
    }
}

impl Transfer<'_> {
    /// Makes `partial` hold the whole file, keeping what it holds already if that proves right.
    pub(crate) async fn complete(&self, partial: &mut Partial, recount: &dyn Fn(&Partial)) -> Result<(), Error> {
        self.progress.turn_to(Activity::Hub);
        // Damage on the disk was found by chunk. Damage on the way cannot be, so the second pass takes everything.
        for _ in 0..2 {
            if self.pass(partial).await?.is_some_and(|hash| hash == self.file.hash) {
                return Ok(());
            }
            partial.retain(|_, _| false)?;
            recount(partial);
        }
        Err(Error::Corrupt { file: self.repository.describe(self.name) })
    }

    /// Fills the gaps, and gives the hash of the file.
    async fn pass(&self, partial: &mut Partial) -> Result<Option<String>, Error> {
        let (size, path) = (self.file.size, partial.path().to_owned());
        let Some(context) = hash::start_as_hub(&self.file.hash, size) else { return Ok(None) };
        let pass = Pass {
            partial: RefCell::new(partial),
            next_segment: Cell::new(0),
            turn: Mutex::new(()),
            sends_ranges: Cell::new(false),
            solid: watch::Sender::new(0),
        };
        let even = (size / (4 * CONNECTIONS as u64)).next_multiple_of(CHUNK);
        let step = even.clamp(SEGMENT_BYTES.start, SEGMENT_BYTES.end);
        let connection = async |_| {
            while pass.next_segment.get() < size {
                let start = pass.next_segment.replace(pass.next_segment.get() + step);
                self.fill(&pass, &(start..size.min(start + step))).await?;
                let solid = pass.first_gap(&(*pass.solid.borrow()..size)).map_or(size, |gap| gap.start);
                pass.solid.send_replace(solid);
            }
            Ok(())
        };
        let hashing = async {
            let hashed = async { hash_behind(File::open(&path)?, context, size, pass.solid.subscribe()).await };
            hashed.await.map_err(Error::disk(&path))
        };
        Ok(Some(try_join(try_join_all((0..CONNECTIONS).map(connection)), hashing).await?.1))
    }

    async fn fill(&self, pass: &Pass<'_>, segment: &Range<u64>) -> Result<(), Error> {
        let (mut retries, refused_ranges) = (Retries::patient(), Cell::new(0));
        while let Some(gap) = pass.first_gap(segment) {
            if let Err(failure) = self.receive(pass, segment, &refused_ranges).await {
                // A bad line that still gets further each time is worth keeping on.
                if pass.first_gap(segment) != Some(gap) {
                    retries = Retries::patient();
                }
                retries.pause(&self.repository.describe(self.name), failure).await?;
            }
        }
        Ok(())
    }

    /// One request, for the segment's first gap.
    async fn receive(&self, pass: &Pass<'_>, segment: &Range<u64>, refused_ranges: &Cell<u32>) -> Result<(), Failure> {
        let size = self.file.size;
        let mut turn = Some(pass.turn.lock().await).filter(|_| !pass.sends_ranges.get());
        let Some(gap) = pass.first_gap(segment) else { return Ok(()) };
        // One refusal may be a slip, but a second means a server that sends only whole files.
        let asked = if refused_ranges.get() < 2 { gap } else { 0..size };
        let mut response = self.repository.read(self.revision, self.name, &asked, size).await?;
        let range = if response.status() == StatusCode::OK {
            pass.sends_ranges.set(false);
            turn = turn.or_else(|| pass.turn.try_lock().ok());
            if turn.is_none() {
                return Ok(());
            }
            0..size
        } else if first_byte(&response) == Some(asked.start) {
            pass.sends_ranges.set(true);
            refused_ranges.set(0);
            drop(turn.take());
            asked
        } else {
            refused_ranges.set(refused_ranges.get() + 1);
            return Err(Failure::passing("it does not send the bytes that were asked for"));
        };
        let mut offset = range.start;
        while offset < range.end {
            let bytes = response.chunk().await?.ok_or_else(|| Failure::passing("the file ends early"))?;
            self.received.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            let wanted = &bytes[..(bytes.len() as u64).min(range.end - offset) as usize];
            self.progress.advance(pass.partial.borrow_mut().write(offset, wanted)?)?;
            offset += wanted.len() as u64;
        }
        Ok(())
    }
}

/// Hashes the file as it becomes solid, so that it is read from memory and the check ends soon after the download.
async fn hash_behind(
    mut file: File,
    mut context: Context,
    size: u64,
    mut solid: watch::Receiver<u64>,
) -> io::Result<String> {
    let mut hashed = 0;
    while hashed < size {
        let end = *solid.wait_for(|&solid| solid > hashed).await.map_err(io::Error::other)?;
        let count = (end - hashed).min(SEGMENT_BYTES.end);
        let work = move || {
            let mut bytes = vec![0; count.min(CHUNK) as usize];
            for start in (0..count).step_by(CHUNK as usize) {
                let chunk = &mut bytes[..CHUNK.min(count - start) as usize];
                file.read_exact(chunk)?;
                context.update(chunk);
            }
            io::Result::Ok((file, context))
        };
        (file, context) = tokio::task::spawn_blocking(work).await??;
        hashed += count;
    }
    Ok(hash::finish(context))
}
