//! A response, whole or as events.

use super::Store;
use super::history::SEARCH;
use super::tools::{INPUT, Origin, Origins};
use crate::ApiError;
use crate::answer::{Block, Change, Chunk, Dialect, Ending, Frames, Kind, Reply};
use crate::fields::Field;
use crate::request::{GenerateRequest, random};
use crate::time::now;
use axum::http::StatusCode;
use pyrosome_engine::Sampling;
use serde_json::{Value, json};

const IN_PROGRESS: &str = "in_progress";

pub(crate) struct Output {
    /// What the ids of the response and its items share.
    key: String,
    /// The response before anything has happened.
    blank: Value,
    tools: Origins,
    client_searches: bool,
    /// Where the response is to be stored, with its input.
    keep: Option<(Store, String)>,
    /// The items that are done.
    done: Vec<Value>,
    events: u64,
}

fn status(ending: Option<&Ending>) -> &'static str {
    if ending.is_some_and(|ending| ending.stop.is_cut()) { "incomplete" } else { "completed" }
}

fn part(block: &Block, text: &str) -> Value {
    match block.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// A model that strays from the schema most likely put the input under another name.
fn custom_input(block: &Block) -> String {
    let arguments = block.arguments();
    let input = arguments.get(INPUT).into_iter().chain(arguments.values()).find_map(Value::as_str);
    input.unwrap_or(&block.text).to_owned()
}

impl Output {
    pub(super) fn new(
        body: &Field,
        request: &GenerateRequest,
        tools: Origins,
        client_searches: bool,
        keep: Option<(Store, String)>,
    ) -> Self {
        let key = format!("{:016x}{:016x}", random(), random());
        let mut blank = json!({
            "id": format!("resp_{key}"), "object": "response", "created_at": now().as_secs(), "status": IN_PROGRESS,
            "model": request.model, "output": [], "error": null, "incomplete_details": null, "usage": null,
            "store": keep.is_some(), "max_output_tokens": Some(request.engine.max_tokens).filter(|&count| count < usize::MAX),
            "truncation": if request.drops_old_turns { "auto" } else { "disabled" },
        });
        let echoed = json!({
            "instructions": null, "previous_response_id": null, "tools": [], "tool_choice": "auto",
            "parallel_tool_calls": true, "temperature": 1, "top_p": 1, "reasoning": null, "metadata": {},
            "text": {"format": {"type": "text"}},
        });
        for (name, default) in echoed.as_object().into_iter().flatten() {
            blank[name] = Some(body.get(name).value).filter(|given| !given.is_null()).unwrap_or(default).clone();
        }
        Self { key, blank, tools, client_searches, keep, done: Vec::new(), events: 0 }
    }

    fn origin(&self, name: &str) -> Origin {
        self.tools.get(name).cloned().unwrap_or_else(|| Origin { name: name.to_owned(), ..Origin::default() })
    }

    fn is_search(&self, name: &str) -> bool {
        self.client_searches && name == SEARCH
    }

    /// The prefix of a block's id, and the name of its `delta` and `done` events.
    fn names(&self, block: &Block) -> (&'static str, &'static str) {
        match &block.kind {
            Kind::Text => ("msg", "output_text"),
            Kind::Reasoning => ("rs", "reasoning_text"),
            Kind::Call { name, .. } if self.is_search(name) => ("tsc", ""),
            Kind::Call { name, .. } if self.origin(name).is_custom => ("ctc", "custom_tool_call_input"),
            Kind::Call { .. } => ("fc", "function_call_arguments"),
        }
    }

    fn item_id(&self, block: &Block, index: usize) -> String {
        format!("{}_{}_{index}", self.names(block).0, self.key)
    }

    /// An item that is in progress has no content yet.
    fn item(&self, block: &Block, index: usize, status: &str) -> Value {
        let is_done = status != IN_PROGRESS;
        let content: Vec<_> = is_done.then(|| part(block, &block.text)).into_iter().collect();
        let mut item = match &block.kind {
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Call { id, name, .. } if self.is_search(name) => json!({
                "type": "tool_search_call", "call_id": format!("call_{id}"), "execution": "client",
                "arguments": block.arguments(),
            }),
            Kind::Call { id, name, .. } => {
                let Origin { namespace, name, is_custom } = self.origin(name);
                let (kind, field, text) = match is_custom {
                    true => ("custom_tool_call", "input", custom_input(block)),
                    false => ("function_call", "arguments", block.text.clone()),
                };
                let text = if is_done { text } else { String::new() };
                let mut call = json!({"type": kind, "call_id": format!("call_{id}"), "name": name, field: text});
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        (item["id"], item["status"]) = (self.item_id(block, index).into(), status.into());
        item
    }

    fn emit(&mut self, name: &str, mut event: Value, frames: &mut Frames) {
        (event["type"], event["sequence_number"]) = (format!("response.{name}").into(), self.events.into());
        self.events += 1;
        frames.event(event);
    }

    /// An event about the content of an item.
    fn emit_content(&mut self, name: &str, (block, index): (&Block, usize), mut event: Value, frames: &mut Frames) {
        (event["item_id"], event["output_index"]) = (self.item_id(block, index).into(), index.into());
        if !matches!(block.kind, Kind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.emit(name, event, frames);
    }

    fn open(&mut self, block: &Block, index: usize, frames: &mut Frames) {
        let item = self.item(block, index, IN_PROGRESS);
        self.emit("output_item.added", json!({"output_index": index, "item": item}), frames);
        if !matches!(block.kind, Kind::Call { .. }) {
            self.emit_content("content_part.added", (block, index), json!({"part": part(block, "")}), frames);
        }
    }

    fn close(&mut self, block: &Block, index: usize, status: &str, frames: &mut Frames) {
        let (item, place, (prefix, name)) = (self.item(block, index, status), (block, index), self.names(block));
        let done = format!("{name}.done");
        match prefix {
            "fc" => self.emit_content(&done, place, json!({"name": item["name"], "arguments": block.text}), frames),
            "tsc" => {}
            // Its input is known only once the arguments around it are whole.
            "ctc" => {
                self.emit_content(&format!("{name}.delta"), place, json!({"delta": item["input"]}), frames);
                self.emit_content(&done, place, json!({"input": item["input"]}), frames);
            }
            _ => {
                self.emit_content(&done, place, json!({"text": block.text}), frames);
                self.emit_content("content_part.done", place, json!({"part": part(block, &block.text)}), frames);
            }
        }
        self.emit("output_item.done", json!({"output_index": index, "item": item}), frames);
        self.done.push(item);
    }

    fn so_far(&self) -> Value {
        let mut response = self.blank.clone();
        response["output"] = self.done.clone().into();
        response
    }
}

impl Dialect for Output {
    fn set_model(&mut self, name: String) {
        self.blank["model"] = name.into();
    }

    fn set_sampling(&mut self, sampling: &Sampling) {
        for (name, value) in [("temperature", sampling.temperature), ("top_p", sampling.top_p)] {
            // Widened as a number, 0.7 would show as 0.699999988079071.
            self.blank[name] = value.to_string().parse::<f64>().ok().into();
        }
    }

    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value {
        let (mut response, usage) = (self.blank.take(), reply.usage);
        let status_of = |index| status(Some(ending).filter(|_| index + 1 == reply.blocks.len()));
        let items = reply.blocks.iter().enumerate().map(|(index, block)| self.item(block, index, status_of(index)));
        (response["output"], response["status"]) = (items.collect(), status(Some(ending)).into());
        match ending.stop.is_cut() {
            true => response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => response["completed_at"] = now().as_secs().into(),
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        });
        response["timings"] = ending.timings(&usage);
        if let Some((store, input)) = self.keep.take() {
            store.insert(format!("resp_{}", self.key), input, &response);
        }
        response
    }

    fn begin(&mut self, frames: &mut Frames) {
        for name in ["created", IN_PROGRESS] {
            self.emit(name, json!({"response": self.blank}), frames);
        }
    }

    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames) {
        for change in &chunk.changes {
            match *change {
                Change::Open(index) => self.open(&reply.blocks[index], index, frames),
                Change::Extend(index, ref text) => {
                    let block = &reply.blocks[index];
                    let (prefix, name) = self.names(block);
                    if !["ctc", "tsc"].contains(&prefix) {
                        self.emit_content(&format!("{name}.delta"), (block, index), json!({"delta": text}), frames);
                    }
                }
                Change::Close(index) => {
                    let ending = chunk.ending.as_ref().filter(|_| index + 1 == reply.blocks.len());
                    self.close(&reply.blocks[index], index, status(ending), frames);
                }
            }
        }
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        let response = self.whole(reply, ending);
        self.emit(status(Some(ending)), json!({"response": response}), frames);
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        let code = match error.status {
            // Codex shortens its conversation on this code.
            _ if error.is_past_context() => error.code,
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_server_error() => "server_error",
            _ => "invalid_prompt",
        };
        let mut response = self.so_far();
        (response["status"], response["error"]) = ("failed".into(), json!({"code": code, "message": error.message}));
        self.emit("failed", json!({"response": response}), frames);
    }

    /// Some clients time the gaps between events, where a comment would not count.
    fn keep_alive(&mut self, _: &Reply, frames: &mut Frames) {
        self.emit(IN_PROGRESS, json!({"response": self.so_far()}), frames);
    }
}
