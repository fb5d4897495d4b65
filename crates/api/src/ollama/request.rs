//! Ollama's chat and generate requests.

use super::Route;
use crate::content::Content;
use crate::fields::Field;
use crate::infill::Gap;
use crate::messages::{Messages, entries};
use crate::request::{self, GenerateRequest, Prompt};
use crate::{ApiError, App};
use pyrosome_chat::{Conversation, Reasoning, ResponseFormat, Role};
use pyrosome_cluster::{Demand, KeepAlive};
use pyrosome_engine::Sampling;
use serde_json::Value;

/// Ollama's own.
const LEAST_CONTEXT: usize = 4;

pub(super) fn read(app: &App, body: &Field, route: Route) -> Result<GenerateRequest, ApiError> {
    let options = body.get("options");
    options.object()?;
    // Ollama's own defaults.
    let mut defaults = Sampling::default();
    (defaults.temperature, defaults.top_k, defaults.top_p) = (0.8, 40, 0.9);
    defaults.penalty_window = 64;
    let mut request = GenerateRequest::new(app, body, prompt(body, route)?, &options, defaults)?;
    if *options.get("num_predict").value != 0 {
        request.limit(&options.get("num_predict"))?;
    }
    request.report_logprobs(body.get("logprobs").is_true()?, &body.get("top_logprobs"))?;
    // Its calls carry their arguments as an object.
    (request.streams, request.streams_calls) = (!body.get("stream").is_false()?, false);
    request.demand = demand(body)?;
    // Front ends send a small `num_ctx` with any history, and count on Ollama to drop what does not fit.
    request.drops_old_turns_from = request.demand.context.filter(|_| *body.get("truncate").value != false);
    Ok(request)
}

pub(super) fn demand(body: &Field) -> Result<Demand, ApiError> {
    let time = body.get("keep_alive").either(["string", "integer"])?;
    let keep_alive = match (time.value.as_f64(), time.value.as_str().filter(|text| !text.is_empty())) {
        (Some(seconds), _) => Some(KeepAlive::from_seconds(seconds)),
        (_, text) => text.map(str::parse).transpose().map_err(|fix| time.invalid(format!("is no time; {fix}")))?,
    };
    // Zero or less leaves it to the server.
    let context = body.get("options").get("num_ctx").integer(i64::MIN..=i64::MAX)?.filter(|&tokens| tokens > 0);
    Ok(Demand { context: context.map(|tokens| (tokens as usize).max(LEAST_CONTEXT)), keep_alive })
}

fn prompt(body: &Field, route: Route) -> Result<Prompt, ApiError> {
    let mut messages = Messages::default();
    match route {
        Route::Chat => entries(&body.get("messages"))?.iter().try_for_each(|message| add(message, &mut messages))?,
        Route::Generate if body.get("raw").is_true()? => {
            body.refuse(&["format", "system", "images", "suffix"])?;
            return Ok(Prompt::Text(body.get("prompt").required_text()?.to_owned()));
        }
        Route::Generate if body.get("suffix").is_used() => {
            body.refuse(&["format", "images"])?;
            return Ok(Prompt::Gap(Gap::between(&body.get("prompt"), &body.get("suffix"))?));
        }
        Route::Generate => {
            if body.get("system").is_used() {
                messages.say(Role::System, body.get("system").required_text()?);
            }
            body.get("prompt").text()?;
            messages.send(Role::User, content(&body.get("images"), &body.get("prompt"))?);
        }
    }
    request::checked(Conversation {
        continue_final_message: messages.end_in_prefill(),
        messages: messages.finish()?,
        tools: request::nested_tools(&body.get("tools"))?,
        response_format: format(&body.get("format").either(["string", "object"])?)?,
        reasoning: match body.get("think").either(["boolean", "string"])? {
            flag if flag.value.is_boolean() => Reasoning { enabled: flag.flag()?, effort: None },
            effort => request::reasoning(&effort)?,
        },
        template_arguments: request::template_arguments(body)?,
        ..Conversation::default()
    })
    .map(Prompt::Chat)
}

/// Ollama puts images before their text.
fn content(images: &Field, text: &Field) -> Result<Content, ApiError> {
    let mut content = Content::default();
    for image in images.one_or_more().iter().filter(|_| images.is_used()) {
        content.push_image(image, image.required_text()?);
    }
    content.add_all(text);
    Ok(content)
}

fn add(message: &Field, messages: &mut Messages) -> Result<(), ApiError> {
    let content = content(&message.get("images"), &message.get("content"))?;
    // Ollama leaves a role that it does not know to the template, and few know any other.
    let role = request::role(message).or_else(|error| message.get("role").text()?.map(|_| Role::User).ok_or(error))?;
    if role == Role::Tool {
        let name = message.get("tool_name").or(message.get("name"));
        messages.result(message.get("tool_call_id").text()?, name.text()?, content);
        return Ok(());
    }
    messages.send(role, content);
    if role == Role::Assistant {
        messages.think(message.get("thinking").text()?.unwrap_or_default());
        for call in message.get("tool_calls").list()? {
            let function = call.get("function");
            let arguments = function.get("arguments").value.clone();
            messages.call(call.get("id").text()?, function.get("name").required_text()?, arguments);
        }
    }
    Ok(())
}

fn format(format: &Field) -> Result<ResponseFormat, ApiError> {
    match format.value {
        _ if !format.is_used() => Ok(ResponseFormat::Text),
        Value::String(word) if word.trim().eq_ignore_ascii_case("json") => Ok(ResponseFormat::JsonObject),
        Value::Object(_) => Ok(ResponseFormat::JsonSchema(format.value.clone())),
        _ => Err(format.invalid("must be \"json\" or a JSON schema")),
    }
}
