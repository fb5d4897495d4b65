//! Tokens to the parts of an answer, with their counts and times.

use super::tokens::{AnswerToken, Tokens};
use super::{Decoder, Update};
use crate::ApiError;
use futures_util::{Stream, StreamExt, stream};
use pyrosome_chat::Delta;
use pyrosome_engine::{Finish, Logprobs, Request};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    /// Part of `prompt`.
    pub cached: usize,
    pub completion: usize,
    /// Part of `completion`.
    pub reasoning: usize,
    /// Of the conversation, to make it fit.
    pub dropped_messages: usize,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Stop {
    /// The model ended its turn.
    End,
    Sequence(String),
    MaxTokens,
    Context,
}

/// Why an answer ended, and how long each part of it took, as this node saw it.
#[derive(Clone)]
pub(crate) struct Ending {
    pub stop: Stop,
    /// Until the instance was ready.
    pub load: Duration,
    /// From then until the first token, with any time in the queue.
    pub prefill: Duration,
    /// From the first token until the last.
    pub decode: Duration,
}

#[derive(Clone)]
pub(crate) struct Logprob {
    pub bytes: Vec<u8>,
    pub logprob: f32,
    pub top: Vec<Logprob>,
}

/// What one token adds, which may be nothing, or include what was held back.
pub(crate) struct Piece {
    pub deltas: Vec<Delta>,
    pub logprob: Option<Logprob>,
    pub usage: Usage,
    /// Since the request came.
    pub elapsed: Duration,
    /// Set on the last piece.
    pub ending: Option<Ending>,
}

/// A prompt, and its tokens if they are wanted. Nothing predicts the first, so its `logprob` is not a number.
pub(crate) struct Echo {
    pub text: String,
    pub tokens: Vec<Logprob>,
}

pub(super) struct Reader {
    decoder: Decoder,
    /// The prompt, until it has been echoed, with its text if it came as one.
    echo: Option<(Vec<u32>, Option<String>)>,
    has_logprobs: bool,
    /// Whether the prompt's tokens are scored. Clients then count on an entry for each token, also for one that ends.
    scores_prompt: bool,
    max_tokens: usize,
    usage: Usage,
    arrival: Instant,
    opened: Instant,
    first_token: Option<Instant>,
}

impl Stop {
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::MaxTokens | Self::Context)
    }
}

impl Ending {
    /// Prompt tokens that were not cached, per second.
    pub fn prefill_rate(&self, usage: &Usage) -> Option<f64> {
        rate(usage.prompt - usage.cached, self.prefill)
    }

    /// The first token belongs to the prefill.
    pub fn decode_rate(&self, usage: &Usage) -> Option<f64> {
        rate(usage.completion.saturating_sub(1), self.decode)
    }

    /// With the names that llama.cpp's server gives them, which chat pages know.
    pub fn timings(&self, usage: &Usage) -> Value {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let mut timings = json!({
            "load_ms": milliseconds(self.load),
            "first_token_ms": milliseconds(self.load + self.prefill),
            "cache_n": usage.cached,
            "prompt_n": usage.prompt - usage.cached,
            "prompt_ms": milliseconds(self.prefill),
            "prompt_per_second": self.prefill_rate(usage),
            "predicted_n": usage.completion,
            "predicted_ms": milliseconds(self.decode),
            "predicted_per_second": self.decode_rate(usage),
        });
        if usage.dropped_messages > 0 {
            timings["dropped_messages"] = usage.dropped_messages.into();
        }
        timings
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    Some(tokens as f64 / time.as_secs_f64()).filter(|rate| rate.is_normal())
}

impl Logprob {
    pub fn token(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// In the shape that OpenAI and Ollama share.
    pub fn json(&self) -> Value {
        let describe = |one: &Self| json!({"token": one.token(), "logprob": one.logprob, "bytes": one.bytes});
        let mut entry = describe(self);
        entry["top_logprobs"] = self.top.iter().map(describe).collect();
        entry
    }
}

impl Reader {
    pub fn new(
        decoder: Decoder,
        request: &Request,
        dropped_messages: usize,
        echo: Option<Option<String>>,
        arrival: Instant,
        opened: Instant,
    ) -> Self {
        let (&Request { max_tokens, scores_prompt, .. }, has_logprobs) = (request, request.sampling.logprobs.is_some());
        let echo = echo.map(|text| (request.tokens.clone(), text));
        let usage = Usage { prompt: request.prompt_length, dropped_messages, ..Usage::default() };
        Self { decoder, echo, has_logprobs, scores_prompt, max_tokens, usage, arrival, opened, first_token: None }
    }

    /// Drops `tokens` as soon as the answer ends, which at a stop string is before they do.
    pub fn read(self, tokens: Tokens) -> impl Stream<Item = Result<Update, ApiError>> + Send {
        let admitted = Update::Admitted(self.usage);
        let pieces = stream::try_unfold(Some((self, tokens)), |state| async move {
            let Some((mut reader, mut tokens)) = state else { return Ok(None) };
            if let Some((prompt, text)) = reader.echo.take() {
                let scores = if reader.scores_prompt { tokens.scores().await? } else { Vec::new() };
                return Ok(Some((Update::Echo(reader.echo_of(&prompt, text, scores)), Some((reader, tokens)))));
            }
            if reader.max_tokens == 0 {
                if !reader.scores_prompt {
                    tokens.next(None).await?;
                }
                return Ok(Some((Update::Piece(reader.piece(Vec::new(), None, Some(Stop::MaxTokens))), None)));
            }
            let token = tokens.next(reader.decoder.was_reasoning().then_some(reader.usage.reasoning)).await?;
            reader.usage.cached = tokens.cached().min(reader.usage.prompt);
            let piece = reader.take(token);
            let rest = piece.ending.is_none().then_some((reader, tokens));
            Ok(Some((Update::Piece(piece), rest)))
        });
        stream::iter([Ok(admitted)]).chain(pieces)
    }

    fn echo_of(&self, prompt: &[u32], text: Option<String>, scores: Vec<Logprobs>) -> Echo {
        let spell = || Vec::from_iter(prompt.iter().flat_map(|&token| self.decoder.vocabulary.bytes(token)).copied());
        let scores = std::iter::once(Logprobs { chosen: f32::NAN, top: Vec::new() }).chain(scores);
        let tokens = prompt.iter().zip(scores).filter(|_| self.has_logprobs).map(|(&id, own)| self.describe(id, &own));
        Echo { text: text.unwrap_or_else(|| String::from_utf8_lossy(&spell()).into_owned()), tokens: tokens.collect() }
    }

    fn take(&mut self, token: AnswerToken) -> Piece {
        self.usage.completion += 1;
        let is_end_token = token.finish == Some(Finish::End);
        let deltas = self.decoder.push(token.id, token.finish);
        self.usage.reasoning += usize::from(!is_end_token && self.decoder.was_reasoning());
        let stop = match (self.decoder.stop_string(), token.finish) {
            (Some(text), _) => Some(Stop::Sequence(text.to_owned())),
            _ if self.decoder.stopped() => Some(Stop::End),
            (None, Some(Finish::End)) => Some(Stop::End),
            (None, Some(Finish::Length)) if self.usage.completion < self.max_tokens => Some(Stop::Context),
            (None, Some(Finish::Length)) => Some(Stop::MaxTokens),
            (None, None) => None,
        };
        let logprobs = token.logprobs.filter(|_| !is_end_token || self.scores_prompt);
        self.piece(deltas, logprobs.map(|logprobs| self.describe(token.id, &logprobs)), stop)
    }

    fn piece(&mut self, deltas: Vec<Delta>, logprob: Option<Logprob>, stop: Option<Stop>) -> Piece {
        let now = Instant::now();
        let first_token = *self.first_token.get_or_insert(now);
        let (load, prefill, decode) = (self.opened - self.arrival, first_token - self.opened, now - first_token);
        Piece {
            deltas,
            logprob,
            usage: self.usage,
            elapsed: now - self.arrival,
            ending: stop.map(|stop| Ending { stop, load, prefill, decode }),
        }
    }

    fn describe(&self, token: u32, logprobs: &Logprobs) -> Logprob {
        // JSON has no infinity, and this is what OpenAI sends for an impossible token.
        let one = |token, logprob: f32, top| Logprob {
            bytes: self.decoder.vocabulary.bytes(token).to_vec(),
            logprob: logprob.clamp(-9999.0, f32::MAX),
            top,
        };
        one(token, logprobs.chosen, logprobs.top.iter().map(|&(id, logprob)| one(id, logprob, Vec::new())).collect())
    }
}
