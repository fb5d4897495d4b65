//! Brings one file from the hub to disk, resumed and verified.

use std::path::Path;

use reqwest::header::CONTENT_RANGE;
use reqwest::{Response, StatusCode};
use ring::digest::Context;
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::Error;
use crate::hub::{RemoteFile, Repository};
use crate::retry::{Failure, Retries};

const READ_BLOCK_BYTES: usize = 1 << 20;

pub(crate) struct Transfer<'a> {
    pub repository: &'a Repository,
    pub revision: &'a str,
    pub file: &'a RemoteFile,
    /// Told how many of the file's bytes are here.
    pub progress: &'a (dyn Fn(u64) + Send + Sync),
}

impl Transfer<'_> {
    /// Makes `path` hold the whole file, keeping what it holds already if that proves right.
    pub(crate) async fn complete(&self, path: &Path) -> Result<(), Error> {
        let mut partial = Partial::open(path, self.file).await?;
        // The second round repairs damage, whether it was on the disk or on the way.
        for _ in 0..2 {
            self.fill(&mut partial).await?;
            if partial.length == self.file.size && self.file.hash.matches(partial.hash.clone()) {
                return partial.sync().await;
            }
            partial.clear().await?;
        }
        Err(Error::Corrupt { file: self.repository.describe(self.file) })
    }

    async fn fill(&self, partial: &mut Partial<'_>) -> Result<(), Error> {
        let mut retries = Retries::default();
        let mut furthest = partial.length;
        while partial.length < self.file.size {
            (self.progress)(partial.length);
            let Err(failure) = self.receive(partial).await else { break };
            partial.sync().await?;
            // A bad line that still gets further each time is worth keeping on.
            if partial.length > furthest {
                furthest = partial.length;
                retries = Retries::default();
            }
            retries.pause(&self.repository.describe(self.file), failure).await?;
        }
        Ok(())
    }

    async fn receive(&self, partial: &mut Partial<'_>) -> Result<(), Failure> {
        let mut response = self.repository.read(self.revision, self.file, partial.length).await?;
        match first_byte(&response) {
            Some(offset) if offset == partial.length => {}
            Some(0) => partial.clear().await?,
            _ => {
                partial.clear().await?;
                return Err(Failure::passing("it does not send the bytes that were asked for"));
            }
        }
        while partial.length < self.file.size {
            let chunk = response.chunk().await?.ok_or_else(|| Failure::passing("the file ends early"))?;
            partial.append(&chunk).await?;
            (self.progress)(partial.length.min(self.file.size));
        }
        Ok(())
    }
}

/// Where in the file the answer's body starts, if it is a part of the file at all.
fn first_byte(response: &Response) -> Option<u64> {
    match response.status() {
        StatusCode::OK => Some(0),
        StatusCode::PARTIAL_CONTENT => {
            let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
            range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
        }
        _ => None,
    }
}

/// The start of a file, with the hash of its bytes so far.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    length: u64,
    hash: Context,
    empty_hash: Context,
}

impl<'a> Partial<'a> {
    async fn open(path: &'a Path, remote: &RemoteFile) -> Result<Self, Error> {
        // Not in append mode: a cancelled download's last write may land late, and must land in its own place.
        let mut options = fs::OpenOptions::new();
        let file = options.read(true).write(true).create(true).open(path).await.map_err(Error::disk(path))?;
        let hash = remote.hash.start(remote.size);
        let mut partial = Self { path, file, length: 0, empty_hash: hash.clone(), hash };
        let mut block = vec![0; READ_BLOCK_BYTES];
        loop {
            match partial.file.read(&mut block).await.map_err(Error::disk(path))? {
                0 => return Ok(partial),
                count => partial.count(&block[..count]),
            }
        }
    }

    async fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.count(bytes);
        self.file.write_all(bytes).await.map_err(Error::disk(self.path))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.length += bytes.len() as u64;
    }

    async fn clear(&mut self) -> Result<(), Error> {
        self.length = 0;
        self.hash = self.empty_hash.clone();
        self.file.set_len(0).await.map_err(Error::disk(self.path))?;
        self.file.rewind().await.map(drop).map_err(Error::disk(self.path))
    }

    async fn sync(&mut self) -> Result<(), Error> {
        // Only `flush` reports a write that failed in the background.
        self.file.flush().await.map_err(Error::disk(self.path))?;
        self.file.sync_all().await.map_err(Error::disk(self.path))
    }
}
