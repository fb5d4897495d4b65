//! A chat completion that runs to its token limit, with exo's measurements.

use super::shapes::{in_snake_case, memory};
use crate::answer::{self, Chunk, Dialect, Ending, Frames, Reply, Usage, respond};
use crate::fields::Field;
use crate::openai::chat::{self, Chat};
use crate::request::GenerateRequest;
use crate::{ApiError, App};
use axum::response::Response;
use serde_json::{Value, json};

struct Bench {
    chat: Chat,
    /// What is set aside for the largest rank, which its peak stays within.
    reserved_bytes: u64,
}

pub(super) fn read(app: &App, body: &Field) -> Result<(GenerateRequest, Chat), ApiError> {
    let (mut request, chat) = chat::read(app, body)?;
    request.refuse_choices()?;
    (request.ignore_eos, request.engine.cache_prompt) = (true, body.get("use_prefix_cache").is_true()?);
    // A model that is kept from ending repeats itself, and draft tokens would flatter it.
    request.engine.speculate = body.get("speculate").is_true()?;
    Ok((request, chat))
}

pub(super) async fn create(app: App, (request, chat): (GenerateRequest, Chat)) -> Result<Response, ApiError> {
    let ranks = app.open(&request.model, request.demand).await?.1.status().ranks.clone();
    let (streams, answer) = (request.streams, app.exo.running.watch(&chat.0.id, answer::generate(&app, request)));
    let reserved_bytes = ranks.iter().map(|rank| rank.reserved_bytes).max().unwrap_or(0);
    respond(streams, answer, Bench { chat, reserved_bytes }).await
}

impl Bench {
    fn stats(&self, Reply { usage, .. }: &Reply, ending: &Ending) -> Value {
        // The last token of a prompt is always computed, for its logits.
        let hit = match usage.cached {
            0 => "none",
            cached if cached + 1 < usage.prompt => "partial",
            _ => "exact",
        };
        json!({
            "prompt_tps": ending.prefill_rate(usage).unwrap_or(0.0),
            "generation_tps": ending.decode_rate(usage).unwrap_or(0.0),
            "prompt_tokens": usage.prompt, "generation_tokens": usage.completion,
            "peak_memory_usage": memory(self.reserved_bytes), "prefix_cache_hit": hit,
        })
    }
}

impl Dialect for Bench {
    fn set_model(&mut self, name: String) {
        self.chat.set_model(name);
    }

    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value {
        let mut whole = self.chat.whole(reply, ending);
        (whole["generation_stats"], whole["power_usage"]) = (self.stats(reply, ending), Value::Null);
        whole
    }

    fn begin(&mut self, frames: &mut Frames) {
        self.chat.begin(frames);
    }

    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames) {
        self.chat.advance(reply, chunk, frames);
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        frames.comment(format_args!("generation_stats {}", in_snake_case(self.stats(reply, ending), false)));
        self.chat.finish(reply, ending, frames);
    }

    fn close(&mut self, usage: &Usage, ending: &Ending, frames: &mut Frames) {
        self.chat.close(usage, ending, frames);
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        self.chat.fail(error, frames);
    }
}
