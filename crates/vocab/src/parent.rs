//! The parent of a worker process, seen from the worker.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{process, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol;

pub(crate) struct Parent {
    is_waiting: Arc<AtomicBool>,
}

impl Parent {
    /// From now on the parent hears a heartbeat whenever it waits, and so can tell slow work from a frozen process.
    pub(crate) fn greet() -> io::Result<Self> {
        io::stdout().write_all(protocol::GREETING)?;
        let is_waiting = Arc::new(AtomicBool::new(true));
        let parent = Self { is_waiting: is_waiting.clone() };
        thread::Builder::new().spawn(move || {
            loop {
                thread::sleep(protocol::HEARTBEAT);
                if is_waiting.load(Ordering::Relaxed) && protocol::write_heartbeat(&mut io::stdout().lock()).is_err() {
                    // Nobody is left to want the answer.
                    process::exit(0);
                }
            }
        })?;
        Ok(parent)
    }

    pub(crate) fn serve<Request: DeserializeOwned, Answer: Serialize>(
        self,
        first: &impl Serialize,
        mut answer: impl FnMut(Request) -> io::Result<Answer>,
    ) -> io::Result<()> {
        let mut serve = || -> io::Result<()> {
            self.send(first)?;
            loop {
                let Some(frame) = protocol::read_frame(&mut io::stdin().lock())? else { continue };
                self.is_waiting.store(true, Ordering::Relaxed);
                let request = postcard::from_bytes(&frame).map_err(io::Error::other)?;
                drop(frame);
                self.send(&answer(request)?)?;
            }
        };
        match serve() {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe) => Ok(()),
            result => result,
        }
    }

    fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let frame = protocol::encode(message)?;
        self.is_waiting.store(false, Ordering::Relaxed);
        protocol::write_frame(&mut io::stdout().lock(), &frame)
    }
}

/// Answers a [`Child`](crate::Child)'s requests on standard input and output, until the input closes.
pub fn serve_parent<Request: DeserializeOwned, Answer: Serialize>(
    first: &impl Serialize,
    answer: impl FnMut(Request) -> io::Result<Answer>,
) -> io::Result<()> {
    Parent::greet()?.serve(first, answer)
}
