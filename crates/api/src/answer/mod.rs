//! A request's answer: from the instance's tokens to text, reasoning and tool calls, in no dialect yet.

mod decoder;
mod fit;
mod markup_stops;
mod reader;
mod reply;
mod respond;
mod tokens;

pub(crate) use reader::{Ending, Logprob, Stop, Usage};
pub(crate) use reply::{Block, Change, Chunk, Kind, Reply};
pub(crate) use respond::{Dialect, Format, Frames, respond};

use crate::models::Lookup;
use crate::request::{GenerateRequest, Prompt, overlay};
use crate::{ApiError, App, bulk};
use axum::response::Response;
use decoder::Decoder;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use pyrosome_chat::{Parser, Prepared};
use pyrosome_cluster::{Excess, Session};
use pyrosome_engine::Sampling;
use pyrosome_vocab::{Span, Text, Vocabulary};
use reader::{Piece, Reader};
use std::time::Instant;
use tokens::{ReasoningBudget, Tokens};

/// What happens to a request, in this order, but that a failover may come between any two pieces.
pub(crate) enum Update {
    /// The default model answers, under this name. It may have yet to load.
    DefaultModel(String),
    /// With the model's defaults.
    Sampling(Sampling),
    /// An instance has queued it.
    Admitted(Usage),
    Piece(Piece),
    /// Why the answer pauses until its instance runs again.
    Failover(String),
}

/// Nothing happens before it is polled, and dropping it cancels the request.
pub(crate) type Answer = BoxStream<'static, Result<Update, ApiError>>;

/// All that a route has left to do once it has read its request.
pub(crate) async fn complete<D: Dialect>(
    app: App,
    (request, dialect): (GenerateRequest, D),
) -> Result<Response, ApiError> {
    respond(request.streams, generate(&app, request), dialect).await
}

pub(crate) fn generate(app: &App, request: GenerateRequest) -> Answer {
    let (app, arrival) = (app.clone(), Instant::now());
    let begin = async move {
        match app.open_own(&request.model).await? {
            Lookup::Found(session) => start(&app, session, request, arrival).await,
            Lookup::Default(name) => {
                let notice = stream::iter([Ok(Update::DefaultModel(name.clone()))]);
                let begin = async move { start(&app, app.node.open(&name).await?, request, arrival).await };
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

pub(crate) fn check_tokens(field: &str, tokens: &[u32], vocabulary: &Vocabulary) -> Result<(), ApiError> {
    let size = vocabulary.size();
    tokens.iter().find(|&&token| token as usize >= size).map_or(Ok(()), |token| {
        Err(ApiError::invalid(format!("{field} has token {token}, but the model's ids are below {size}")).about(field))
    })
}

async fn start(app: &App, session: Session, request: GenerateRequest, arrival: Instant) -> Result<Answer, ApiError> {
    let (vocabulary, opened) = (session.vocabulary().clone(), Instant::now());
    session.check_generates()?;
    check_tokens("stop_token_ids", &request.engine.end_tokens, &vocabulary)?;
    let room = fit::room(session.status().context, request.engine.max_tokens);
    let excess = if request.token_limit.is_some() { Excess::Keep } else { Excess::Refuse };
    let (mut engine, mut parser, mut markers) = (request.engine, Parser::plain(), Vec::new());
    engine.tokens = match request.prompt {
        Prompt::Chat(mut conversation) => {
            if request.drops_old_turns {
                fit::drop_old_turns(app, &session, &mut conversation, room).await?;
            }
            if excess == Excess::Refuse {
                bulk::refuse_past_context(&session, &conversation).await?;
            }
            let spans;
            Prepared { spans, grammar: engine.grammar, parser, markers } =
                app.templates.prepare(&vocabulary, conversation).await?;
            session.encode(&Text::of(&spans), excess).await?
        }
        Prompt::Text(text) => {
            let spans =
                if request.adds_bos { document(text, &vocabulary) } else { vec![Span { text, literal: false }] };
            session.encode(&Text::of(&spans), excess).await?
        }
        Prompt::Tokens(tokens) => check_tokens("prompt", &tokens, &vocabulary).map(|()| tokens)?,
    };
    if let Some(limit) = request.token_limit {
        fit::cut_tokens(&mut engine.tokens, limit, room);
    }
    engine.prompt_length = engine.tokens.len();
    engine.end_tokens.extend(vocabulary.end_tokens.iter().filter(|_| !request.ignore_eos));
    engine.sampling = overlay(overlay(engine.sampling, vocabulary.sampling), request.requested_sampling);

    let budget = match request.reasoning_budget.zip(parser.reasoning_end()) {
        Some((tokens, closing_tag)) => Some(ReasoningBudget::new(&session, tokens, closing_tag).await?),
        None => None,
    };
    let (sampling, parser) =
        (engine.sampling.clone(), if request.streams_calls { parser } else { parser.with_whole_calls() });
    let decoder = Decoder::new(vocabulary.clone(), parser, markers, request.output, sampling.min_tokens);
    let reader = Reader::new(decoder, &engine, arrival, opened);
    let mut generation = session.generate(engine)?;
    generation.start().await?;
    let mut meter = app.metrics.meter(&session.status().model);
    let failovers = stream::unfold(session.failovers(), async |mut failovers| {
        failovers.changed().await.ok()?;
        let cause = failovers.borrow_and_update().clone();
        Some((Ok(Update::Failover(cause)), failovers))
    });
    let updates = stream::select(reader.read(Tokens::new(generation, vocabulary, budget)), failovers);
    Ok(stream::iter([Ok(Update::Sampling(sampling))])
        .chain(updates)
        .inspect(move |update| meter.observe(update))
        .boxed())
}
