//! A question's answer: from the instance's tokens to text, reasoning and tool calls, in no dialect yet.

mod decoder;
mod fit;
mod markup_stops;
mod reader;
mod reply;
mod respond;

pub(crate) use reader::{Ending, Logprob, Stop, Usage};
pub(crate) use reply::{Block, Change, Kind, Reply, Step};
pub(crate) use respond::{Dialect, Format, Frames, respond};

use crate::models::Lookup;
use crate::question::{Prompt, Question, overlay};
use crate::{ApiError, App, bulk};
use decoder::Decoder;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use pyrosome_chat::{Parser, Prepared};
use pyrosome_cluster::{Excess, Generation, Session};
use pyrosome_engine::{Request, Sampling};
use pyrosome_vocab::{Span, Text, Vocabulary};
use reader::{Piece, Reader, Sampled};
use std::time::Instant;

/// What happens to a question, in this order, but that a setback may come between any two pieces.
pub(crate) enum Update {
    /// The default model answers, under this name. It may have yet to load.
    DefaultModel(String),
    /// With the model's defaults.
    Sampling(Sampling),
    /// An instance has queued it.
    Admitted(Usage),
    Piece(Piece),
    /// Why the answer pauses until its instance runs again.
    Setback(String),
}

/// Nothing happens before it is polled, and dropping it cancels the request.
pub(crate) type Answer = BoxStream<'static, Result<Update, ApiError>>;

pub(crate) fn ask(app: &App, question: Question) -> Answer {
    let (app, arrival) = (app.clone(), Instant::now());
    let begin = async move {
        match app.open_own(&question.model).await? {
            Lookup::Found(session) => start(&app, session, question, arrival).await,
            Lookup::Default(name) => {
                let notice = stream::iter([Ok(Update::DefaultModel(name.clone()))]);
                let begin = async move { start(&app, app.node.open(&name).await?, question, arrival).await };
                Ok(notice.chain(stream::once(begin).try_flatten()).boxed())
            }
        }
    };
    stream::once(begin).try_flatten().boxed()
}

/// Text with the token in front that the model expects at the start of a document.
pub(crate) fn document(text: String, vocabulary: &Vocabulary) -> Vec<Span> {
    let start = vocabulary.bos_token.clone().filter(|token| vocabulary.adds_bos && !text.starts_with(token));
    start.into_iter().chain([text]).map(|text| Span { text, literal: false }).collect()
}

/// The prompt's tokens, the answer's grammar, its parser and what that takes for markup.
async fn prepare(
    app: &App,
    session: &Session,
    prompt: Prompt,
    adds_bos: bool,
    excess: Excess,
) -> Result<(Vec<u32>, Option<String>, Parser, Vec<String>), ApiError> {
    let vocabulary = session.vocabulary();
    match prompt {
        Prompt::Chat(conversation) => {
            if excess == Excess::Refuse {
                bulk::refuse_past_context(session, &conversation).await?;
            }
            let Prepared { spans, grammar, parser, markers } = app.templates.prepare(vocabulary, conversation).await?;
            Ok((session.encode(&Text::of(&spans), excess).await?, grammar, parser, markers))
        }
        Prompt::Text(text) => {
            let spans = if adds_bos { document(text, vocabulary) } else { vec![Span { text, literal: false }] };
            Ok((session.encode(&Text::of(&spans), excess).await?, None, Parser::plain(), Vec::new()))
        }
        Prompt::Tokens(tokens) => {
            check_tokens("prompt", tokens.iter().copied(), vocabulary)?;
            Ok((tokens, None, Parser::plain(), Vec::new()))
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

async fn start(app: &App, session: Session, mut question: Question, arrival: Instant) -> Result<Answer, ApiError> {
    let (vocabulary, opened) = (session.vocabulary().clone(), Instant::now());
    session.check_generates()?;
    check_tokens("stop_token_ids", question.output.stop_tokens.iter().copied(), &vocabulary)?;
    let room = fit::room(session.status().context, question.max_tokens);
    if let (Prompt::Chat(conversation), true) = (&mut question.prompt, question.drops_old_turns) {
        fit::drop_old_turns(app, &session, conversation, room).await?;
    }
    let excess = if question.token_limit.is_some() { Excess::Keep } else { Excess::Refuse };
    let (mut tokens, grammar, parser, markers) =
        prepare(app, &session, question.prompt, question.adds_bos, excess).await?;
    let grammar = crate::constraint::grammar(question.format).await?.or(grammar);
    if let Some(limit) = question.token_limit {
        fit::cut_tokens(&mut tokens, limit, room);
    }
    let sampling = overlay(overlay(question.sampling, vocabulary.sampling), question.requested_sampling);
    let own_ends = if question.ignore_eos { &[][..] } else { &vocabulary.end_tokens };
    let end_tokens = [own_ends, &question.output.stop_tokens].concat();
    let mut request = Request::new(tokens, question.max_tokens.unwrap_or(usize::MAX), end_tokens, sampling.clone());
    (request.grammar, request.cache_prompt, request.speculate) = (grammar, question.cache_prompt, question.speculate);
    request.cache_scope = app.tenant.cache_scope(&question.cache_salt);

    let parser = if question.streams_calls { parser } else { parser.with_whole_calls() };
    let decoder = Decoder::new(vocabulary, parser, markers, question.output, sampling.min_tokens);
    let reader = Reader::new(decoder, &request, arrival, opened);
    let mut generation = session.generate(request)?;
    generation.start().await?;
    let mut meter = app.metrics.meter(&session.status().model);
    let setbacks = stream::unfold(session.setbacks(), async |mut setbacks| {
        setbacks.changed().await.ok()?;
        let cause = setbacks.borrow_and_update().clone();
        Some((Ok(Update::Setback(cause)), setbacks))
    });
    let updates = stream::select(reader.read(sampled(generation)), setbacks);
    Ok(stream::iter([Ok(Update::Sampling(sampling))])
        .chain(updates)
        .inspect(move |update| meter.observe(update))
        .boxed())
}

fn sampled(generation: Generation) -> impl Stream<Item = Result<Sampled, ApiError>> + Send + Unpin {
    Box::pin(stream::try_unfold(generation, async |mut generation| {
        let token = generation.next().await?;
        let cached_tokens = generation.cached_tokens();
        Ok(Some((Sampled { id: token.id, logprobs: token.logprobs, finish: token.finish, cached_tokens }, generation)))
    }))
}
