//! A message, whole or as events.

use super::signature;
use crate::ApiError;
use crate::answer::{Block, Change, Chunk, Dialect, Ending, Frames, Kind, Reply, Stop, Usage};
use crate::request::random;
use serde_json::{Value, json};

pub(crate) struct MessageResponse {
    id: String,
    model: String,
    has_started: bool,
    omits_thinking: bool,
}

/// Here `input_tokens` leaves out what was cached.
fn usage(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    })
}

fn stop(reply: &Reply, ending: &Ending) -> (&'static str, Option<String>) {
    match &ending.stop {
        Stop::MaxTokens => ("max_tokens", None),
        Stop::Context => ("model_context_window_exceeded", None),
        _ if reply.has_calls() => ("tool_use", None),
        Stop::Sequence(text) => ("stop_sequence", Some(text.clone())),
        Stop::End => ("end_turn", None),
    }
}

fn emit_delta(index: usize, delta: Value, frames: &mut Frames) {
    frames.event(json!({"type": "content_block_delta", "index": index, "delta": delta}));
}

impl MessageResponse {
    pub(super) fn new(model: &str, omits_thinking: bool) -> Self {
        Self { id: format!("msg_{:016x}", random()), model: model.to_owned(), has_started: false, omits_thinking }
    }

    fn signature(&self, block: &Block) -> String {
        if self.omits_thinking { signature::carrying(&block.text) } else { signature::BLANK.to_owned() }
    }

    fn content(&self, block: &Block, is_whole: bool) -> Value {
        let text = if is_whole { block.text.as_str() } else { "" };
        match &block.kind {
            Kind::Text => json!({"type": "text", "text": text}),
            Kind::Reasoning => {
                let signature = if is_whole { self.signature(block) } else { String::new() };
                let thinking = if self.omits_thinking { "" } else { text };
                json!({"type": "thinking", "thinking": thinking, "signature": signature})
            }
            Kind::Call { id, name, .. } => {
                let input = if is_whole { block.arguments() } else { Default::default() };
                json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
            }
        }
    }

    fn blank(&self, reply: &Reply) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": [],
            "stop_reason": null, "stop_sequence": null, "usage": usage(&reply.usage),
        })
    }

    /// Put off until the first token if that comes soon, since only then is it known what was cached.
    fn start(&mut self, reply: &Reply, frames: &mut Frames) {
        if !std::mem::replace(&mut self.has_started, true) {
            frames.event(json!({"type": "message_start", "message": self.blank(reply)}));
        }
    }
}

impl Dialect for MessageResponse {
    fn set_model(&mut self, name: String) {
        self.model = name;
    }

    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value {
        let (mut message, (reason, sequence)) = (self.blank(reply), stop(reply, ending));
        message["content"] = reply.blocks.iter().map(|block| self.content(block, true)).collect();
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
        message["timings"] = ending.timings(&reply.usage);
        message
    }

    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames) {
        self.start(reply, frames);
        for change in &chunk.changes {
            match *change {
                Change::Open(index) => {
                    let block = self.content(&reply.blocks[index], false);
                    frames.event(json!({"type": "content_block_start", "index": index, "content_block": block}));
                }
                Change::Extend(index, ref text) => {
                    let delta = match reply.blocks[index].kind {
                        Kind::Text => json!({"type": "text_delta", "text": text}),
                        Kind::Reasoning if self.omits_thinking => continue,
                        Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                        Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                    };
                    emit_delta(index, delta, frames);
                }
                Change::Close(index) => {
                    if reply.blocks[index].kind == Kind::Reasoning {
                        let signature = self.signature(&reply.blocks[index]);
                        emit_delta(index, json!({"type": "signature_delta", "signature": signature}), frames);
                    }
                    frames.event(json!({"type": "content_block_stop", "index": index}));
                }
            }
        }
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        let (reason, sequence) = stop(reply, ending);
        let (delta, timings) =
            (json!({"stop_reason": reason, "stop_sequence": sequence}), ending.timings(&reply.usage));
        frames
            .event(json!({"type": "message_delta", "delta": delta, "usage": usage(&reply.usage), "timings": timings}));
        frames.event(json!({"type": "message_stop"}));
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        frames.event(error.anthropic_body());
    }

    fn keep_alive(&mut self, reply: &Reply, frames: &mut Frames) {
        self.start(reply, frames);
        frames.event(json!({"type": "ping"}));
    }
}
