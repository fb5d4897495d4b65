//! Requests, and what must hold of their answers.

use super::engine::{Lab, next_token};
use super::world::World;
use crate::error::Error;
use pyrosome_engine::{Request, Sampling};
use pyrosome_mesh::lock;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The limits that docs/cluster.md states.
const CRASHES_PER_REQUEST: usize = 4;
const LAUNCHES_PER_REQUEST: usize = 16;
const CRASHES_PER_INSTANCE: usize = 5;
const RENEWING_SERVICE: Duration = Duration::from_secs(60);

/// Whether an answer may end with this error, going by what the runners saw and not by what the nodes counted.
fn is_past_limit(lab: &Lab, model: &str, error: &Error, last_token: Instant) -> bool {
    let crashes = lock(&lab.crashes);
    let latest_first = crashes.iter().rev().filter(|crash| crash.model == model);
    match error {
        Error::GaveUp { .. } => {
            let unproven = latest_first.clone().take_while(|crash| crash.service < RENEWING_SERVICE).count();
            latest_first.count().min(unproven + 1) >= CRASHES_PER_INSTANCE
        }
        _ => {
            let launches = lock(&lab.launches);
            let later = launches.iter().filter(|((other, _), ready)| other == model && **ready >= last_token);
            latest_first.filter(|crash| crash.noticed_by >= last_token).count() >= CRASHES_PER_REQUEST
                || 1 + later.count() >= LAUNCHES_PER_REQUEST
        }
    }
}

impl World {
    /// Sends a request, whose answer is checked token by token.
    pub fn ask(&self, index: usize, model: &'static str) {
        self.ask_slowly(index, model, 1 + self.lab.executor.below(40), Duration::ZERO);
    }

    /// The same for `length` tokens, with a pause after reading each.
    pub fn ask_slowly(&self, index: usize, model: &'static str, length: usize, pause: Duration) {
        let (mut clients, shared, lab) = (lock(&self.clients), self.clients.clone(), self.lab.clone());
        clients.sent += 1;
        let number = clients.sent;
        clients.open.insert(number, self.computers[index].process.clone());
        drop(self.on(index, async move |node| {
            let mut tokens = vec![(number % 256) as u32, (number / 256 % 256) as u32];
            let (mut has_failed_over, mut last_token) = (false, Instant::now());
            let answer = async {
                let session = node.open(model).await?;
                let request = Request::new(tokens.clone(), length, Vec::new(), Sampling::default());
                let (mut generation, causes) = (session.generate(request)?, session.failovers());
                loop {
                    let token = generation.next().await?;
                    assert_eq!(token.id, next_token(model, &tokens), "answer {number} has changed");
                    tokens.push(token.id);
                    (has_failed_over, last_token) = (!causes.borrow().is_empty(), Instant::now());
                    if token.finish.is_some() {
                        return Ok(());
                    } else if !pause.is_zero() {
                        sleep(pause).await;
                    }
                }
            };
            let (result, mut clients) = (answer.await, lock(&shared));
            clients.open.remove(&number);
            match result {
                Ok(()) => {
                    assert_eq!(tokens.len(), 2 + length, "answer {number} has another length");
                    clients.tally.answers += 1;
                    clients.tally.failovers += usize::from(has_failed_over);
                }
                // The client's own node is lost.
                Err(Error::Stopping(_)) if node.snapshot().members.own.leaving => {}
                Err(error) if is_past_limit(&lab, model, &error, last_token) => {
                    tracing::warn!("answer {number} was given up: {error}");
                    clients.tally.given_up += 1;
                }
                Err(error) => panic!("answer {number} of {model} on node {index} was lost: {error}"),
            }
        }));
    }
}
