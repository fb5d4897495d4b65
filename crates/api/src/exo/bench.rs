//! A chat completion that runs to its token limit, with exo's measurements.

use super::shapes::{in_snake_case, memory};
use crate::answer::{self, Dialect, Ending, Frames, Reply, Step, respond};
use crate::body::Body;
use crate::fields::Field;
use crate::openai::chat::{Chat, Envelope};
use crate::openai::chat_question;
use crate::{ApiError, App};
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

struct Bench {
    chat: Chat,
    /// What is set aside for the largest rank, which its peak stays within.
    reserved_bytes: u64,
}

pub(super) async fn create(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let fields = Field::root(&body)?;
    let (mut question, streams) = (chat_question(&fields)?, fields.get("stream").is_true()?);
    (question.ignore_eos, question.cache_prompt) = (true, fields.get("use_prefix_cache").is_true()?);
    // A model that is kept from ending repeats itself, and guesses would flatter it.
    question.speculate = fields.get("speculate").is_true()?;
    let envelope = Envelope::new("chatcmpl", &fields, &question)?;
    let ranks = app.open(&question.model).await?.1.status().ranks.clone();
    let answer = app.exo.running.watch(&envelope.id, answer::ask(&app, question));
    let reserved_bytes = ranks.iter().map(|rank| rank.reserved_bytes).max().unwrap_or(0);
    respond(answer, Bench { chat: Chat(envelope), reserved_bytes }, streams).await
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

    fn advance(&mut self, reply: &Reply, step: &Step, frames: &mut Frames) {
        self.chat.advance(reply, step, frames);
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        frames.comment(format_args!("generation_stats {}", in_snake_case(self.stats(reply, ending), false)));
        self.chat.finish(reply, ending, frames);
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        self.chat.fail(error, frames);
    }
}
