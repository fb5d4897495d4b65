//! The completion of raw text, with no chat template.

use super::chat::{Envelope, finish_reason};
use crate::answer::{Chunk, Dialect, Ending, Frames, Kind, Logprob, Reply};
use crate::fields::Field;
use crate::request::{GenerateRequest, Prompt, token_count};
use crate::{ApiError, App};
use pyrosome_engine::Sampling;
use serde_json::{Map, Value, json};

const OBJECT: &str = "text_completion";
/// OpenAI's default for this route alone.
const MAX_TOKENS: usize = 16;

pub(super) struct Completion {
    envelope: Envelope,
    /// The prompt, if it is to come first.
    echo: String,
    /// The characters so far, with the prompt's.
    offset: usize,
}

pub(super) fn read(app: &App, body: &Field) -> Result<(GenerateRequest, Completion), ApiError> {
    body.refuse(&["suffix"])?;
    let prompt = prompt(&body.get("prompt").either(["string", "array"])?)?;
    let mut request = GenerateRequest::new(app, body, prompt, body, Sampling::default())?;
    let limit = body.get("max_completion_tokens").or(body.get("max_tokens")).or(body.get("n_predict"));
    request.engine.max_tokens = token_count(&limit)?.unwrap_or(MAX_TOKENS);
    match body.get("logprobs").either(["integer", "boolean"])? {
        flag if flag.value.is_boolean() => request.report_logprobs(flag.is_true()?, &body.get("top_logprobs"))?,
        count => request.report_logprobs(count.is_set(), &count)?,
    }
    let text = if let Prompt::Text(text) = &request.prompt { Some(text.as_str()) } else { None };
    let echo = match (body.get("echo").is_true()?, text) {
        (false, _) => String::new(),
        (true, Some(text)) if request.engine.sampling.logprobs.is_none() => text.to_owned(),
        _ => return Err(body.get("echo").invalid("is not supported with logprobs or with token ids")),
    };
    let offset = text.unwrap_or_default().chars().count();
    let dialect = Completion { envelope: Envelope::new("cmpl", body, &request)?, echo, offset };
    Ok((request, dialect))
}

fn prompt(field: &Field) -> Result<Prompt, ApiError> {
    match field.value.as_array().map(Vec::as_slice) {
        None => Ok(Prompt::Text(field.required_text()?.to_owned())),
        Some([] | [Value::Number(_), ..]) => field.tokens().map(Prompt::Tokens),
        Some([_]) => prompt(&field.list()?[0]),
        Some(_) => Err(field.invalid("has several prompts; send a request for each, and they run together")),
    }
}

impl Completion {
    fn choices(&mut self, text: &str, entries: &[Logprob], finish_reason: Option<&str>) -> Value {
        let text = std::mem::take(&mut self.echo) + text;
        let logprobs = self.envelope.logprobs.then(|| self.logprobs(entries));
        json!([{"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}])
    }

    fn logprobs(&mut self, entries: &[Logprob]) -> Value {
        let each = |field: &dyn Fn(&Logprob) -> Value| entries.iter().map(field).collect::<Value>();
        let top =
            |entry: &Logprob| entry.top.iter().map(|one| (one.token(), one.logprob.into())).collect::<Map<_, _>>();
        let mut offsets = Vec::new();
        for entry in entries {
            offsets.push(self.offset);
            self.offset += entry.token().chars().count();
        }
        json!({
            "tokens": each(&|entry| entry.token().into()),
            "token_logprobs": each(&|entry| entry.logprob.into()),
            "top_logprobs": each(&|entry| top(entry).into()),
            "text_offset": offsets,
        })
    }
}

impl Dialect for Completion {
    fn set_model(&mut self, name: String) {
        self.envelope.model = name;
    }

    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value {
        let choices = self.choices(&reply.all(&Kind::Text), &reply.logprobs, Some(finish_reason(reply, ending)));
        self.envelope.whole(OBJECT, choices, reply, ending)
    }

    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames) {
        let text = chunk.added(reply, &Kind::Text);
        if !text.is_empty() || chunk.logprob.is_some() {
            let choices = self.choices(&text, chunk.logprob.as_slice(), None);
            frames.data(self.envelope.wrap(OBJECT, choices));
        }
    }

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames) {
        let choices = self.choices("", &[], Some(finish_reason(reply, ending)));
        self.envelope.finish(OBJECT, choices, reply, ending, frames);
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        frames.data(error.body());
    }
}
