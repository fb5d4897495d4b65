//! A request's answer: from the instance's tokens to text, reasoning and tool calls, in no dialect yet.

mod choices;
mod decoder;
mod fit;
mod markup_stops;
mod prompt;
mod reader;
mod reply;
mod respond;
mod tokens;

pub(crate) use choices::{Choice, generate_each};
pub(crate) use prompt::{check_tokens, document};
pub(crate) use reader::{Echo, Ending, Logprob, Piece, Stop, Usage};
pub(crate) use reply::{Block, Change, Chunk, Kind, Reply};
pub(crate) use respond::{Dialect, Format, Frames, respond, respond_each};

use crate::models::Lookup;
use crate::request::{GenerateRequest, Prompt};
use crate::{ApiError, App};
use axum::response::Response;
use decoder::Decoder;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use prompt::Reading;
use pyrosome_cluster::Session;
use pyrosome_engine::Sampling;
use reader::Reader;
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
    /// The prompt, if the request wants it back.
    Echo(Echo),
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
    request.refuse_choices()?;
    respond(request.streams, generate(&app, request), dialect).await
}

pub(crate) fn generate(app: &App, request: GenerateRequest) -> Answer {
    let (app, arrival) = (app.clone(), Instant::now());
    let entry = app.entry.clone();
    let begin = async move {
        match app.open_own(&request.model, request.demand).await? {
            Lookup::Found(session) => start(&app, session, request, arrival).await,
            Lookup::Default(name) => {
                let notice = stream::iter([Ok(Update::DefaultModel(name.clone()))]);
                let begin = async move {
                    let session = app.open_exact(&name, request.demand).await?;
                    start(&app, session, GenerateRequest { model: name, ..request }, arrival).await
                };
                Ok(notice.chain(stream::once(begin).try_flatten()).boxed())
            }
        }
    };
    stream::once(begin).try_flatten().inspect(move |update| entry.observe(update)).boxed()
}

async fn start(
    app: &App,
    session: Session,
    mut request: GenerateRequest,
    arrival: Instant,
) -> Result<Answer, ApiError> {
    let (vocabulary, opened) = (session.vocabulary().clone(), Instant::now());
    session.check_generates()?;
    check_tokens("stop_token_ids", &request.engine.end_tokens, &vocabulary)?;
    request.fill_in(&vocabulary, app.node.named_model(&request.model).as_ref());
    request.drops_old_turns |= request.drops_old_turns_from.is_some_and(|least| session.status().context >= least);
    let text = match &request.prompt {
        Prompt::Text(text) if request.echoes && request.token_limit.is_none() => Some(text.clone()),
        _ => None,
    };
    let Reading { parser, markers, pixels, dropped_messages } = prompt::encode(app, &session, &mut request).await?;
    let mut engine = request.engine;
    engine.scores_prompt = request.echoes && engine.sampling.logprobs.is_some() && engine.prompt_length > 1;
    engine.end_tokens.extend(vocabulary.end_tokens.iter().filter(|_| !request.ignore_eos));

    let budget = match request.reasoning_budget.zip(parser.reasoning_end()) {
        Some((tokens, closing_tag)) => Some(ReasoningBudget::new(&session, tokens, closing_tag).await?),
        None => None,
    };
    let (sampling, parser) =
        (engine.sampling.clone(), if request.streams_calls { parser } else { parser.with_whole_calls() });
    let decoder = Decoder::new(vocabulary.clone(), parser, markers, request.output, sampling.min_tokens);
    let reader = Reader::new(decoder, &engine, dropped_messages, request.echoes.then_some(text), arrival, opened);
    // A request for nothing still leaves its prompt in the cache.
    engine.max_tokens = engine.max_tokens.max(usize::from(!engine.scores_prompt));
    let mut generation = session.generate(engine)?.showing(pixels);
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
