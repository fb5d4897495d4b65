//! A request's prompt as tokens.

use super::fit;
use crate::images::{Gallery, Viewer};
use crate::request::{GenerateRequest, Prompt, random};
use crate::tenant::hash;
use crate::{ApiError, App, bulk};
use pyrosome_chat::{Conversation, Parser, Prepared};
use pyrosome_cluster::{Excess, PixelSource, Session};
use pyrosome_engine::CacheScope;
use pyrosome_vocab::{Span, Text, Vocabulary};

/// What goes with a prompt's tokens.
pub(super) struct Reading {
    pub parser: Parser,
    pub markers: Vec<String>,
    pub pixels: Option<PixelSource>,
    pub dropped_messages: usize,
}

/// Turns conversations into the tokens of one instance.
pub(super) struct Chats<'c> {
    app: &'c App,
    session: &'c Session,
    gallery: Gallery,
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

impl Chats<'_> {
    /// Puts the tokens, tiles and grammar into `engine`.
    pub async fn encode(
        &self,
        conversation: Box<Conversation>,
        excess: Excess,
        engine: &mut pyrosome_engine::Request,
    ) -> Result<Reading, ApiError> {
        let Self { app, session, gallery } = self;
        if excess == Excess::Refuse {
            bulk::refuse_past_context(session, &conversation).await?;
        }
        let Prepared { spans, images, grammar, parser, markers } =
            app.templates.prepare(session.vocabulary(), conversation).await?;
        let bytes: usize = spans.iter().map(|span| span.text.len()).sum();
        let encode = |spans: Vec<Span>, before: usize| async move {
            match excess == Excess::Refuse && before > 2 * session.status().context {
                true => Err(session.far_past_context(before.max(bytes / 4)).into()),
                false => Ok(session.encode(&Text::of(&spans), excess).await?),
            }
        };
        let mut prompt = gallery.encode(session.abilities().tower.as_ref(), (spans, images), encode).await?;
        let pixels = prompt.pixels(&app.images);
        (engine.tokens, engine.tiles, engine.grammar) = (prompt.tokens, prompt.tiles, grammar);
        Ok(Reading { parser, markers, pixels, dropped_messages: 0 })
    }
}

/// Takes the request's prompt, and completes its `engine` with it.
pub(super) async fn encode(app: &App, session: &Session, request: &mut GenerateRequest) -> Result<Reading, ApiError> {
    let (vocabulary, status, engine) = (session.vocabulary(), session.status(), &mut request.engine);
    let room = fit::room(status.context, engine.max_tokens);
    let excess = if request.token_limit.is_some() { Excess::Keep } else { Excess::Refuse };
    let mut reading = Reading { parser: Parser::plain(), markers: Vec::new(), pixels: None, dropped_messages: 0 };
    match std::mem::take(&mut request.prompt) {
        Prompt::Chat(mut conversation) => {
            let scope =
                if engine.cache_prompt { engine.cache_scope } else { CacheScope(hash(&random().to_le_bytes())) };
            let (name, tower, context) = (&status.model, session.abilities().tower.as_ref(), status.context);
            let gallery = Viewer { app, name, tower, scope, context }.gather(&mut conversation).await?;
            let chats = Chats { app, session, gallery };
            let dropped_messages =
                if request.drops_old_turns { fit::drop_old_turns(&chats, &mut conversation, room).await? } else { 0 };
            reading = Reading { dropped_messages, ..chats.encode(conversation, excess, engine).await? };
        }
        Prompt::Text(text) => {
            let spans = if request.adds_bos { document(text, vocabulary) } else { vec![Span { text, literal: false }] };
            engine.tokens = session.encode(&Text::of(&spans), excess).await?;
        }
        Prompt::Tokens(tokens) => engine.tokens = check_tokens("prompt", &tokens, vocabulary).map(|()| tokens)?,
        Prompt::Gap(gap) => gap.encode(session, room, engine).await?,
    }
    if let Some(limit) = request.token_limit {
        let whole = engine.tokens.len();
        fit::cut_tokens(&mut engine.tokens, limit, room);
        if engine.tokens.len() < whole && !engine.tiles.is_empty() {
            let message =
                "truncate_prompt_tokens cannot cut a prompt with images; send truncation: \"auto\" in its place";
            return Err(ApiError::invalid(message).about("truncate_prompt_tokens"));
        }
    }
    engine.prompt_length = engine.tokens.len();
    Ok(reading)
}
