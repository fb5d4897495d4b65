//! Ollama's answers, whole or as one JSON object a line.

use crate::ApiError;
use crate::answer::{Block, Change, Chunk, Dialect, Ending, Format, Frames, Kind, Logprob, Reply};
use crate::time::{now, rfc3339};
use serde_json::{Value, json};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Chat,
    Generate,
}

pub(crate) struct Lines {
    model: String,
    route: Route,
}

#[derive(Default)]
struct Content<'r> {
    text: String,
    thinking: String,
    calls: Vec<Value>,
    logprobs: &'r [Logprob],
}

pub(super) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn call(block: &Block) -> Option<Value> {
    let Kind::Call { index, id, name } = &block.kind else { return None };
    Some(
        json!({"id": format!("call_{id}"), "function": {"index": index, "name": name, "arguments": block.arguments()}}),
    )
}

impl Lines {
    pub(super) fn new(model: &str, route: Route) -> Self {
        Self { model: model.to_owned(), route }
    }

    fn line(&self, Content { text, thinking, calls, logprobs }: Content) -> Value {
        let mut line = json!({"model": self.model, "created_at": rfc3339(now()), "done": false});
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.iter().map(Logprob::json).collect();
        }
        let holder = match self.route {
            Route::Chat => {
                line["message"] = json!({"role": "assistant", "content": text});
                &mut line["message"]
            }
            Route::Generate => {
                line["response"] = text.into();
                &mut line
            }
        };
        if !thinking.is_empty() {
            holder["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            holder["tool_calls"] = calls.into();
        }
        line
    }

    fn last(&self, content: Content, reason: &str) -> Value {
        let mut line = self.line(content);
        (line["done"], line["done_reason"]) = (true.into(), reason.into());
        line
    }

    /// The answer to a request that generates nothing.
    pub(super) fn done(&self, reason: &str) -> Value {
        self.last(Content::default(), reason)
    }

    fn counted(&self, content: Content, reply: &Reply, ending: &Ending) -> Value {
        let mut line = self.last(content, if ending.stop.is_cut() { "length" } else { "stop" });
        for (name, count) in [
            ("total_duration", nanoseconds(ending.load + ending.prefill + ending.decode)),
            ("load_duration", nanoseconds(ending.load)),
            ("prompt_eval_count", reply.usage.prompt as u64),
            ("prompt_eval_cached_count", reply.usage.cached as u64),
            ("prompt_eval_duration", nanoseconds(ending.prefill)),
            ("eval_count", reply.usage.completion as u64),
            ("eval_duration", nanoseconds(ending.decode)),
        ] {
            line[name] = count.into();
        }
        line
    }
}

impl Dialect for Lines {
    const FORMAT: Format = Format::JsonLines;

    fn set_model(&mut self, name: String) {
        self.model = name;
    }

    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value {
        let content = Content {
            text: reply.all(&Kind::Text),
            thinking: reply.all(&Kind::Reasoning),
            calls: reply.blocks.iter().filter_map(call).collect(),
            logprobs: &reply.logprobs,
        };
        self.counted(content, reply, ending)
    }

    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames) {
        let closed =
            |change: &Change| if let Change::Close(index) = change { call(&reply.blocks[*index]) } else { None };
        let content = Content {
            text: chunk.added(reply, &Kind::Text),
            thinking: chunk.added(reply, &Kind::Reasoning),
            calls: chunk.changes.iter().filter_map(closed).collect(),
            logprobs: chunk.logprob.as_slice(),
        };
        if content.text.len() + content.thinking.len() + content.calls.len() + content.logprobs.len() > 0 {
            frames.data(self.line(content));
        }
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        frames.data(self.counted(Content::default(), reply, ending));
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        frames.data(error.ollama_body());
    }

    /// Clients parse every line, so it is one that adds nothing.
    fn keep_alive(&mut self, _: &Reply, frames: &mut Frames) {
        frames.data(self.line(Content::default()));
    }
}
