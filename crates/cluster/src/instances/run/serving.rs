//! A ready run at work: requests go to rank 0, and their tokens come back.

use super::ranks::{Fault, Ranks};
use super::state::{Change, Client, Job, Run};
use super::usage::OpenCall;
use crate::error::{Error, call};
use crate::instances::host::ToHost;
use pyrosome_engine::runner::{FromRunner, ToRunner};
use pyrosome_engine::{Event, Failure, MAX_REQUESTS, PackedTask, TokenTable};
use pyrosome_mesh::{Callee, lock};
use pyrosome_vocab::{Span, Vocabulary};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::time::Instant;

// These go to the coordinator of the run with this epoch.
call!(pub(crate) struct RunVocabulary(pub u64) => Vocabulary);

// One window of a text.
call!(pub(crate) struct RunEncode(pub u64, pub Vec<Span>) => Vec<u32>);

// Gives `None` once the task is running or queued, and then each event.
call!(pub(crate) struct Submit(pub u64, pub PackedTask) => Option<Event>);

impl Run {
    pub fn vocabulary(&self) -> Result<Vocabulary, Error> {
        let _call = OpenCall::begin(&self.usage, false);
        Ok(self.tokenizer()?.vocabulary().clone())
    }

    pub async fn encode(&self, window: Vec<Span>) -> Result<Vec<u32>, Error> {
        let _call = OpenCall::begin(&self.usage, false);
        self.tokenizer()?.encode(&self.spec.model, window).await
    }

    pub async fn submit(&self, task: PackedTask, mut caller: Callee<Submit>) -> io::Result<()> {
        let _call = OpenCall::begin(&self.usage, true);
        let mut admitted = match caller.keep_alive(Admitted::new(self, task)).await? {
            Ok(admitted) => admitted,
            Err(error) => return caller.writer.send(&Some(Err(error))).await,
        };
        let mut reply: Result<Option<Event>, Error> = Ok(None);
        while reply.as_ref().is_ok_and(|event| !event.as_ref().is_some_and(Event::is_last)) {
            caller.writer.send(&Some(reply)).await?;
            reply = caller.keep_alive(admitted.next()).await?.map(Some);
        }
        caller.writer.send(&Some(reply)).await
    }
}

/// A request that a run has accepted. Dropping it cancels the request.
struct Admitted<'r> {
    run: &'r Run,
    events: mpsc::Receiver<Option<Result<Event, Failure>>>,
    _permit: SemaphorePermit<'r>,
}

impl<'r> Admitted<'r> {
    /// Only a grammar needs rank 0's word, so other requests are answered at once, even in the middle of a long step.
    async fn new(run: &'r Run, task: PackedTask) -> Result<Self, Error> {
        let permit = run.places.try_acquire().map_err(|_| Failure::Overloaded(MAX_REQUESTS))?;
        // With room for the whole answer, a slow client never holds up the others.
        let (client, events) = mpsc::channel(task.max_tokens.min(run.plan.context) + 2);
        let (mut admitted, has_grammar) = (Self { run, events, _permit: permit }, task.has_grammar);
        if run.jobs.send((task, client)).await.is_err() {
            return Err(run.ending().await);
        }
        if has_grammar {
            admitted.event().await?;
        }
        Ok(admitted)
    }

    async fn next(&mut self) -> Result<Event, Error> {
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

impl Drop for Admitted<'_> {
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
    report: &(dyn Fn(Change) + Sync),
    run: &Run,
    ranks: &mut Ranks,
    jobs: &mut mpsc::Receiver<Job>,
) -> Result<Infallible, Fault> {
    let mut clients: BTreeMap<u64, Client> = BTreeMap::new();
    let (mut next_id, mut last_token, mut has_token_table) = (0, None, false);
    loop {
        tokio::select! {
            biased;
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
                Some((rank, FromRunner::Failed { message, blame })) => {
                    return Err(ranks.explain(rank, message, blame).await);
                }
                Some((_, FromRunner::ExpertLoad(load))) if !load.is_empty() => {
                    report(Change::ExpertLoad(load));
                }
                Some(_) => {}
            },
        }
    }
}

async fn cancel_departed(clients: &mut BTreeMap<u64, Client>, ranks: &mut Ranks) {
    for id in clients.extract_if(.., |_, client| client.is_closed()).map(|(id, _)| id).collect::<Vec<_>>() {
        ranks.send(0, &ToHost::Runner(ToRunner::Cancel(id))).await;
    }
}
