//! A ready run at work: requests go to rank 0, and their tokens come back.

use super::Run;
use super::ranks::{Fault, Ranks};
use crate::host::ToHost;
use crate::ledger::key_of;
use crate::{Error, Node, lock};
use pyrosome_engine::runner::{FromRunner, ToRunner};
use pyrosome_engine::{Event, Failure, MAX_REQUESTS, PackedTask, TokenTable};
use pyrosome_vocab::Vocabulary;
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Instant;
use tokio::sync::{SemaphorePermit, mpsc};

/// `None` says that the request's grammar is usable.
type Client = mpsc::Sender<Option<Result<Event, Failure>>>;

pub(super) type Job = (PackedTask, Client);

/// A request that a run has accepted. Dropping it cancels the request.
pub(super) struct Place<'r> {
    run: &'r Run,
    events: mpsc::Receiver<Option<Result<Event, Failure>>>,
    _permit: SemaphorePermit<'r>,
}

impl<'r> Place<'r> {
    /// Only a grammar needs rank 0's word, so other requests are answered at once, even in the middle of a long step.
    pub async fn take(run: &'r Run, task: PackedTask) -> Result<Self, Error> {
        let permit = run.places.try_acquire().map_err(|_| Failure::Overloaded(MAX_REQUESTS))?;
        // With room for the whole answer, a slow client never holds up the others.
        let (client, events) = mpsc::channel(task.max_tokens.min(run.plan.context) + 2);
        let (mut place, has_grammar) = (Self { run, events, _permit: permit }, task.has_grammar);
        if run.jobs.send((task, client)).await.is_err() {
            return Err(run.ending().await);
        }
        if has_grammar {
            place.event().await?;
        }
        Ok(place)
    }

    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.event().await? {
                return Ok(event);
            }
        }
    }

    async fn event(&mut self) -> Result<Option<Event>, Error> {
        tokio::select! {
            biased;
            Some(event) = self.events.recv() => Ok(event.transpose()?),
            ending = self.run.ending() => Err(ending),
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.events.close();
        self.run.departures.notify_one();
    }
}

fn token_table(vocabulary: &Vocabulary) -> TokenTable {
    let token = |token| (vocabulary.bytes(token).to_vec(), vocabulary.is_special(token));
    TokenTable { tokens: (0..vocabulary.size() as u32).map(token).collect(), end_tokens: vocabulary.end_tokens.clone() }
}

/// Serves until a rank fails.
pub(super) async fn serve(
    node: &Node,
    run: &Run,
    ranks: &mut Ranks,
    jobs: &mut mpsc::Receiver<Job>,
) -> Result<Infallible, Fault> {
    let mut clients: HashMap<u64, Client> = HashMap::new();
    let (mut next_id, mut last_token, mut has_token_table) = (0, None, false);
    loop {
        tokio::select! {
            () = run.departures.notified() => cancel_departed(&mut clients, ranks).await,
            Some((task, client)) = jobs.recv() => {
                // Rank 0 has the same bound, and this request may have the place of one that has just left.
                cancel_departed(&mut clients, ranks).await;
                if client.is_closed() {
                    continue;
                }
                if task.has_grammar && !has_token_table && let Ok(tokenizer) = run.tokenizer() {
                    has_token_table = true;
                    ranks.send(0, &ToHost::Runner(ToRunner::TokenTable(token_table(tokenizer.vocabulary())))).await;
                }
                next_id += 1;
                clients.insert(next_id, client);
                ranks.send(0, &ToHost::Runner(ToRunner::Submit(next_id, task))).await;
            }
            message = ranks.receive() => match message {
                None => ranks.beat().await,
                Some((_, FromRunner::Compiled(ids))) => {
                    ids.iter().filter_map(|id| clients.get(id)).for_each(|client| drop(client.try_send(None)));
                }
                Some((_, FromRunner::Events(events))) => {
                    for (id, event) in events {
                        let more = event.as_ref().is_ok_and(|event| !event.is_last());
                        let alone = (clients.len() == 1).then(|| (id, Instant::now()));
                        if let Some(((before, then), (_, now))) = std::mem::replace(&mut last_token, alone).zip(alone)
                            && before == id
                        {
                            lock(&run.usage).note_token(now - then);
                        }
                        // The queue holds a whole answer, so this fails only if the client left.
                        let _ = clients.get(&id).map(|client| client.try_send(Some(event)));
                        if !more {
                            clients.remove(&id);
                        }
                    }
                }
                Some((rank, FromRunner::Figures(figures))) => lock(&run.usage).figures[rank] = figures,
                Some((rank, FromRunner::Failed { message, secondary })) => {
                    return Err(ranks.explain(rank, message, secondary).await);
                }
                Some((_, FromRunner::ExpertLoad(load))) if !load.is_empty() => {
                    node.peek(|state| state.expert_loads.note(key_of(&run.spec.model), &load));
                }
                Some(_) => {}
            },
        }
    }
}

async fn cancel_departed(clients: &mut HashMap<u64, Client>, ranks: &mut Ranks) {
    for id in clients.extract_if(|_, client| client.is_closed()).map(|(id, _)| id).collect::<Vec<_>>() {
        ranks.send(0, &ToHost::Runner(ToRunner::Cancel(id))).await;
    }
}
