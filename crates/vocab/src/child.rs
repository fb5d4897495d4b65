//! Work that a model's files can make abort or run away is done in a child process.

use std::io::{self, ErrorKind, Write};
use std::marker::PhantomData;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::process::Process;
use crate::protocol;

#[derive(Debug, thiserror::Error)]
pub enum ChildError {
    #[error("its process cannot start: {0}")]
    Spawn(io::Error),
    #[error("{0}")]
    Ended(String),
}

/// A process that runs [`serve_parent`] and begins by sending a `First`. One that dies is replaced at the next request.
pub struct Child<First> {
    command: Box<dyn Fn() -> Command + Send + Sync>,
    deadline: Duration,
    process: Mutex<Process>,
    first: PhantomData<fn() -> First>,
}

impl<First: DeserializeOwned> Child<First> {
    /// The deadline holds for the start and for each answer.
    pub fn start(
        command: impl Fn() -> Command + Send + Sync + 'static,
        deadline: Duration,
    ) -> Result<(Self, First), ChildError> {
        let (process, first) = Self::spawn(command(), deadline)?;
        Ok((Self { command: Box::new(command), deadline, process: Mutex::new(process), first: PhantomData }, first))
    }

    pub fn ask<Answer: DeserializeOwned>(&self, request: &impl Serialize) -> Result<Answer, ChildError> {
        let request = protocol::encode(request).map_err(|error| ChildError::Ended(error.to_string()))?;
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        if !process.is_running() {
            *process = Self::spawn((self.command)(), self.deadline)?.0;
        }
        process.send(request);
        process.receive(self.deadline).map_err(ChildError::Ended)
    }

    fn spawn(command: Command, deadline: Duration) -> Result<(Process, First), ChildError> {
        let mut process = Process::spawn(command).map_err(ChildError::Spawn)?;
        let first = process.receive(deadline).map_err(ChildError::Ended)?;
        Ok((process, first))
    }
}

/// Answers a [`Child`]'s requests on standard input and output, until the input closes.
pub fn serve_parent<Request: DeserializeOwned, Answer: Serialize>(
    first: &impl Serialize,
    mut answer: impl FnMut(Request) -> io::Result<Answer>,
) -> io::Result<()> {
    let mut serve = || -> io::Result<()> {
        let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
        output.write_all(protocol::GREETING)?;
        protocol::write_frame(&mut output, &protocol::encode(first)?)?;
        loop {
            let request = postcard::from_bytes(&protocol::read_frame(&mut input)?).map_err(io::Error::other)?;
            protocol::write_frame(&mut output, &protocol::encode(&answer(request)?)?)?;
        }
    };
    match serve() {
        Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe) => Ok(()),
        result => result,
    }
}
