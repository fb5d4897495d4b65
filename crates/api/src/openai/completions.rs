//! The completion of raw text, with no chat template.

use super::chat::{Envelope, finish_reason};
use crate::answer::{self, Dialect, Ending, Frames, Kind, Logprob, Reply, Step, respond};
use crate::body::Body;
use crate::fields::Field;
use crate::question::{Prompt, Question};
use crate::{ApiError, App};
use axum::extract::State;
use axum::response::Response;
use pyrosome_engine::Sampling;
use serde_json::{Map, Value, json};

const OBJECT: &str = "text_completion";
/// OpenAI's default for this route alone.
const MAX_TOKENS: usize = 16;

struct Completion {
    envelope: Envelope,
    /// The prompt, if it is to come first.
    echo: String,
    /// The characters so far, with the prompt's.
    offset: usize,
}

pub(super) async fn create(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let fields = Field::root(&body)?;
    fields.refuse(&["suffix"])?;
    let mut question = Question::new(&fields, prompt(&fields.get("prompt"))?, &fields, Sampling::default())?;
    match fields.get("max_completion_tokens").or(fields.get("max_tokens")).or(fields.get("n_predict")) {
        limit if limit.is_set() => question.limit(&limit)?,
        _ => question.max_tokens = Some(MAX_TOKENS),
    }
    match fields.get("logprobs") {
        flag if flag.value.is_boolean() => question.report_logprobs(flag.is_true()?, &fields.get("top_logprobs"))?,
        count => question.report_logprobs(count.is_set(), &count)?,
    }
    let text = if let Prompt::Text(text) = &question.prompt { Some(text.as_str()) } else { None };
    let echo = match (fields.get("echo").is_true()?, text) {
        (false, _) => String::new(),
        (true, Some(text)) if question.sampling.logprobs.is_none() => text.to_owned(),
        _ => return Err(fields.get("echo").invalid("is not supported with logprobs or with token ids")),
    };
    let offset = text.unwrap_or_default().chars().count();
    let dialect = Completion { envelope: Envelope::new("cmpl", &fields, &question)?, echo, offset };
    let streams = fields.get("stream").is_true()?;
    drop(body);
    respond(answer::ask(&app, question), dialect, streams).await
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

    fn advance(&mut self, reply: &Reply, step: &Step, frames: &mut Frames) {
        let text = step.added(reply, &Kind::Text);
        if !text.is_empty() || step.logprob.is_some() {
            let choices = self.choices(&text, step.logprob.as_slice(), None);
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
