//! Work that a model's files can make abort or run away is done in a child process.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::marker::PhantomData;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::process::Process;
use crate::protocol;

/// How many processes may be lost over one request.
const TRIES: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum ChildError {
    #[error("its process cannot start: {0}")]
    Spawn(io::Error),
    /// What it was given made it end, or run away.
    #[error("{0}")]
    Ended(String),
    /// It was killed or frozen from outside, or cannot be replaced.
    #[error("{0}")]
    Lost(String),
}

/// A process that runs [`serve_parent`](crate::serve_parent) and begins by sending a `First`. One that dies or freezes
/// is replaced. If its request was not at fault, the next one answers it.
pub struct Child<First> {
    command: Box<dyn Fn() -> Command + Send + Sync>,
    deadline: Duration,
    process: Mutex<Process>,
    /// A replacement that begins otherwise has read other files.
    first_hash: u64,
    first: PhantomData<fn() -> First>,
}

impl<First: DeserializeOwned> Child<First> {
    /// The deadline holds for the start and for each answer.
    pub fn start(
        command: impl Fn() -> Command + Send + Sync + 'static,
        deadline: Duration,
    ) -> Result<(Self, First), ChildError> {
        let (process, first) = despite_losses(|| spawn(command(), deadline))?;
        let (command, process) = (Box::new(command), Mutex::new(process));
        Ok((Self { command, deadline, process, first_hash: hash(&first), first: PhantomData }, decode(&first)?))
    }

    pub fn ask<Answer: DeserializeOwned>(&self, request: &impl Serialize) -> Result<Answer, ChildError> {
        let request = Arc::new(protocol::encode(request).map_err(|error| ChildError::Ended(error.to_string()))?);
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        decode(&despite_losses(|| {
            if !process.is_running() {
                *process = self.replacement()?;
            }
            process.send(request.clone());
            process.receive(self.deadline)
        })?)
    }

    fn replacement(&self) -> Result<Process, ChildError> {
        match spawn((self.command)(), self.deadline) {
            Ok((process, first)) if hash(&first) == self.first_hash => Ok(process),
            Ok(_) => Err(ChildError::Lost("its process ended, and the model's files have changed since".to_owned())),
            Err(ChildError::Ended(reason)) => Err(ChildError::Lost(reason)),
            Err(error) => Err(error),
        }
    }
}

fn spawn(command: Command, deadline: Duration) -> Result<(Process, Vec<u8>), ChildError> {
    let mut process = Process::spawn(command).map_err(ChildError::Spawn)?;
    let first = process.receive(deadline)?;
    Ok((process, first))
}

fn despite_losses<T>(mut attempt: impl FnMut() -> Result<T, ChildError>) -> Result<T, ChildError> {
    let mut early = std::iter::repeat_with(&mut attempt).take(TRIES - 1);
    early.find(|result| !matches!(result, Err(ChildError::Lost(_)))).unwrap_or_else(attempt)
}

fn decode<T: DeserializeOwned>(frame: &[u8]) -> Result<T, ChildError> {
    postcard::from_bytes(frame).map_err(|_| ChildError::Ended("its process gave an unreadable answer".to_owned()))
}

fn hash(frame: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    frame.hash(&mut hasher);
    hasher.finish()
}
