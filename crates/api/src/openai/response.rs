//! A chat completion, whole or as server-sent events.

use crate::ApiError;
use crate::answer::{Answer, ChatRequest, Piece, random};
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use pyrosome_engine::Finish;
use pyrosome_vocab::Vocabulary;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Comments at this interval keep clients from giving up during a long prefill.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// What every object of one completion repeats.
pub(super) struct Envelope {
    id: String,
    created: u64,
    model: String,
    logprobs: bool,
}

fn finish_reason(finish: Option<Finish>) -> Option<&'static str> {
    finish.map(|finish| if finish == Finish::End { "stop" } else { "length" })
}

fn usage(answer: &Answer) -> Value {
    let (prompt, completion) = (answer.prompt_tokens, answer.completion_tokens);
    json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
}

fn logprob_entry(piece: &Piece, vocabulary: &Vocabulary) -> Option<Value> {
    let describe = |&(token, logprob): &(u32, f32)| {
        let bytes = vocabulary.bytes(token);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
    };
    let (token, logprobs) = piece.logprobs.as_ref()?;
    let mut entry = describe(&(*token, logprobs.chosen));
    entry["top_logprobs"] = logprobs.top.iter().map(describe).collect();
    Some(entry)
}

impl Envelope {
    pub fn new(request: &ChatRequest) -> Self {
        Self {
            id: format!("chatcmpl-{:016x}", random()),
            created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs()),
            model: request.model.clone(),
            logprobs: request.sampling.logprobs.is_some(),
        }
    }

    fn wrap(&self, object: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn choice(&self, (field, content): (&str, Value), entries: Vec<Value>, finish: Option<Finish>) -> Value {
        let logprobs = self.logprobs.then(|| json!({"content": entries, "refusal": null}));
        json!([{"index": 0, field: content, "logprobs": logprobs, "finish_reason": finish_reason(finish)}])
    }

    fn chunk(&self, delta: Value, entry: Option<Value>, finish: Option<Finish>) -> String {
        self.wrap("chat.completion.chunk", self.choice(("delta", delta), entry.into_iter().collect(), finish))
            .to_string()
    }

    pub async fn collect(self, mut answer: Answer) -> Result<Value, ApiError> {
        let (mut text, mut entries, mut finish) = (String::new(), Vec::new(), None);
        while finish.is_none() {
            let piece = answer.next().await?;
            entries.extend(logprob_entry(&piece, &answer.vocabulary));
            text += &piece.text;
            finish = piece.finish;
        }
        let message = json!({"role": "assistant", "content": text, "refusal": null});
        let mut completion = self.wrap("chat.completion", self.choice(("message", message), entries, finish));
        completion["usage"] = usage(&answer);
        Ok(completion)
    }

    /// The events for the next token, and whether more follow. A failure is an error event, never a false stop.
    async fn next_events(&self, answer: &mut Answer, include_usage: bool) -> (Vec<String>, bool) {
        let piece = match answer.next().await {
            Ok(piece) => piece,
            Err(error) => return (vec![error.body().to_string()], false),
        };
        let mut events = Vec::new();
        let entry = logprob_entry(&piece, &answer.vocabulary);
        if !piece.text.is_empty() || entry.is_some() {
            events.push(self.chunk(json!({"content": piece.text}), entry, None));
        }
        if piece.finish.is_some() {
            events.push(self.chunk(json!({}), None, piece.finish));
            if include_usage {
                let mut last = self.wrap("chat.completion.chunk", json!([]));
                last["usage"] = usage(answer);
                events.push(last.to_string());
            }
            events.push("[DONE]".to_owned());
        }
        (events, piece.finish.is_none())
    }

    pub fn stream(self, answer: Answer, include_usage: bool) -> impl IntoResponse {
        let opening = self.chunk(json!({"role": "assistant", "content": ""}), None, None);
        let rest = stream::unfold(Some((self, answer)), move |state| async move {
            let (envelope, mut answer) = state?;
            let (events, more) = envelope.next_events(&mut answer, include_usage).await;
            Some((stream::iter(events), more.then_some((envelope, answer))))
        });
        let events =
            stream::iter([opening]).chain(rest.flatten()).map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE))
    }
}
