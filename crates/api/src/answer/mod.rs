//! A question's answer: from the instance's tokens to text, reasoning and tool calls, in no dialect yet.

mod reader;
mod reply;
mod respond;

pub(crate) use reader::{Ending, Logprob, Stop, Usage};
pub(crate) use reply::{Block, Change, Kind, Reply, Step};
pub(crate) use respond::{Dialect, Format, Frames, respond};

use crate::question::{Prompt, Question};
use crate::{ApiError, App};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use pyrosome_chat::{Parser, Prepared};
use pyrosome_cluster::{Generation, Session};
use pyrosome_engine::Request;
use pyrosome_vocab::{Span, Vocabulary};
use reader::{Piece, Reader, Sampled};
use std::time::Instant;

/// What happens to a question, in this order, but that a setback may come between any two pieces.
pub(crate) enum Update {
    /// An instance has queued it.
    Admitted(Usage),
    Piece(Piece),
    /// Why the answer pauses until its instance runs again.
    Setback(String),
}

/// Nothing happens before it is polled, and dropping it cancels the request.
pub(crate) type Answer = BoxStream<'static, Result<Update, ApiError>>;

pub(crate) fn ask(app: &App, question: Question) -> Answer {
    stream::once(start(app.clone(), question, Instant::now())).try_flatten().boxed()
}

/// Text with the token in front that the model expects at the start of a document.
pub(crate) fn document(text: String, vocabulary: &Vocabulary) -> Vec<Span> {
    let start = vocabulary.bos_token.clone().filter(|token| vocabulary.adds_bos && !text.starts_with(token));
    start.into_iter().chain([text]).map(|text| Span { text, literal: false }).collect()
}

/// The prompt's tokens, the answer's grammar and its parser.
async fn prepare(app: &App, session: &Session, prompt: Prompt) -> Result<(Vec<u32>, Option<String>, Parser), ApiError> {
    let vocabulary = session.vocabulary();
    match prompt {
        Prompt::Chat(conversation) => {
            let Prepared { spans, grammar, parser } = app.templates.prepare(vocabulary, conversation).await?;
            Ok((session.encode(spans).await?, grammar, parser))
        }
        Prompt::Text(text) => Ok((session.encode(document(text, vocabulary)).await?, None, Parser::plain())),
        Prompt::Tokens(tokens) => {
            check_tokens("prompt", tokens.iter().copied(), vocabulary)?;
            Ok((tokens, None, Parser::plain()))
        }
    }
}

pub(crate) fn check_tokens(
    field: &str,
    mut tokens: impl Iterator<Item = u32>,
    vocabulary: &Vocabulary,
) -> Result<(), ApiError> {
    let size = vocabulary.size();
    tokens.find(|&token| token as usize >= size).map_or(Ok(()), |token| {
        Err(ApiError::invalid(format!("{field} has token {token}, but the model's ids are below {size}")).about(field))
    })
}

async fn start(app: App, question: Question, arrival: Instant) -> Result<Answer, ApiError> {
    let cache_scope = app.tenant.cache_scope(&question.cache_salt);
    let Question {
        model, prompt, max_tokens, stop, ignore_eos, sampling, streams_calls, cache_prompt, speculate, ..
    } = question;
    let session = app.open(&model).await?;
    let (vocabulary, opened) = (session.vocabulary().clone(), Instant::now());
    session.check_generates()?;
    let (tokens, grammar, parser) = prepare(&app, &session, prompt).await?;
    let parser = if streams_calls { parser.with_stop(stop) } else { parser.with_stop(stop).with_whole_calls() };
    let end_tokens = if ignore_eos { Vec::new() } else { vocabulary.end_tokens.clone() };
    let mut request = Request::new(tokens, max_tokens.unwrap_or(usize::MAX), end_tokens, sampling);
    (request.grammar, request.cache_prompt, request.speculate) = (grammar, cache_prompt, speculate);
    request.cache_scope = cache_scope;

    let reader = Reader::new(vocabulary, parser, &request, arrival, opened);
    let mut generation = session.generate(request)?;
    generation.start().await?;
    let mut meter = app.metrics.meter(&session.status().model);
    let setbacks = stream::unfold(session.setbacks(), async |mut setbacks| {
        setbacks.changed().await.ok()?;
        let cause = setbacks.borrow_and_update().clone();
        Some((Ok(Update::Setback(cause)), setbacks))
    });
    let updates = stream::select(reader.read(sampled(generation)), setbacks);
    Ok(updates.inspect(move |update| meter.observe(update)).boxed())
}

fn sampled(generation: Generation) -> impl Stream<Item = Result<Sampled, ApiError>> + Send + Unpin {
    Box::pin(stream::try_unfold(generation, async |mut generation| {
        let token = generation.next().await?;
        let cached_tokens = generation.cached_tokens();
        Ok(Some((Sampled { id: token.id, logprobs: token.logprobs, finish: token.finish, cached_tokens }, generation)))
    }))
}
