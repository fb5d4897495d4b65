//! What a template can do and how it wants its messages, found by rendering small conversations with it.

use serde_json::{Value, json};

use crate::Error;
use crate::parser::{Delta, Parser};
use crate::schema::Tool;
use crate::syntax::{Form, GRANITE, HERMES, Markup, Opening, SYNTAXES, Syntax};

const QUESTION: &str = "probe-question";
const NAME: &str = "probe_tool";
const ARGUMENT: &str = "probe-argument";
const TEXT: &str = "probe-text";
const OTHER: &str = "probe-other";

pub(crate) struct Capabilities {
    pub syntax: &'static Syntax,
    /// Whether the template puts `tools` in the prompt, for calls in `syntax`.
    pub lists_tools: bool,
    /// Whether it fails on a tool without a description or parameters.
    pub needs_whole_tools: bool,
    /// None if earlier calls must be given to it as text.
    pub calls: Option<Calls>,
    pub shows_results: bool,
    /// Whether it shows a result that follows no call.
    pub shows_orphans: bool,
    pub shows_system: bool,
    pub shows_later_system: bool,
    /// Whether user and assistant must take turns.
    pub alternates: bool,
    pub reasoning: ReasoningField,
}

/// How a template takes an assistant's calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Calls {
    pub string_arguments: bool,
    pub null_content: bool,
    /// Whether a message may have text as well.
    pub with_text: bool,
    /// Whether a message may have more than one.
    pub several: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum ReasoningField {
    Named(&'static str),
    /// A `thinking` part of the content.
    Part,
}

impl ReasoningField {
    pub(crate) fn set(self, message: &mut Value, reasoning: &str) {
        match self {
            Self::Named(name) => message[name] = reasoning.into(),
            Self::Part => {
                let text = message["content"].as_str().unwrap_or_default();
                message["content"] =
                    json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]);
            }
        }
    }
}

/// Renders messages with or without a tool.
struct Probe<F>(F);

impl<F: Fn(&[Value], Option<Value>) -> Result<String, Error>> Probe<F> {
    /// Empty if the template does not take these messages.
    fn render(&self, messages: &[Value], tool: Option<Value>) -> Result<String, Error> {
        match self.0(messages, tool.map(|function| json!([{"type": "function", "function": function}]))) {
            Err(Error::Refused { .. } | Error::Failed { .. }) => Ok(String::new()),
            result => result,
        }
    }

    fn shows(&self, turns: &[(&str, &str)]) -> Result<bool, Error> {
        let messages: Vec<Value> = turns.iter().map(|(role, text)| message(role, text)).collect();
        let prompt = self.render(&messages, None)?;
        Ok(turns.iter().all(|(_, text)| prompt.contains(text)))
    }

    /// What follows the question in an exchange with these calls, once `change` has altered the assistant's message.
    fn exchange(&self, calls: Calls, values: &[&str], change: impl Fn(&mut Value)) -> Result<String, Error> {
        let id = |index: usize| format!("probe000{index}");
        let call = |(index, value)| {
            let arguments = json!({"key": value});
            let arguments = if calls.string_arguments { arguments.to_string().into() } else { arguments };
            json!({"id": id(index), "type": "function", "function": {"name": NAME, "arguments": arguments}})
        };
        let result =
            |index| json!({"role": "tool", "tool_call_id": id(index), "name": NAME, "content": "probe-result"});
        let content = if calls.null_content { Value::Null } else { "".into() };
        let tool_calls: Vec<Value> = values.iter().enumerate().map(call).collect();
        let mut assistant = json!({"role": "assistant", "content": content, "tool_calls": tool_calls});
        change(&mut assistant);
        let messages: Vec<Value> =
            [message("user", QUESTION), assistant].into_iter().chain((0..values.len()).map(result)).collect();
        let prompt = self.render(&messages, Some(function()))?;
        Ok(prompt.rsplit_once(QUESTION).map(|(_, rest)| rest.to_owned()).unwrap_or_default())
    }

    /// The syntax whose parser reads back the call that the template wrote.
    fn calls(&self) -> Result<Option<(&'static Syntax, Calls)>, Error> {
        let mut readable = Vec::new();
        for (string_arguments, null_content) in [(false, false), (false, true), (true, false), (true, true)] {
            let calls = Calls { string_arguments, null_content, ..Calls::default() };
            let text = self.exchange(calls, &[ARGUMENT], |_| ())?;
            let syntax = SYNTAXES.into_iter().find(|syntax| reads(syntax, &text));
            // The wrong shape shows as more text: an empty turn, "None", or arguments in quotes.
            readable.extend(syntax.map(|syntax| (text.replace(' ', "").len(), syntax, calls)));
        }
        let Some((_, syntax, mut calls)) = readable.into_iter().min_by_key(|(length, ..)| *length) else {
            return Ok(None);
        };
        calls.with_text = reads(syntax, &self.exchange(calls, &[ARGUMENT], |turn| turn["content"] = TEXT.into())?);
        calls.several = self.exchange(calls, &[ARGUMENT, OTHER], |_| ())?.contains(OTHER);
        Ok(Some((syntax, calls)))
    }

    fn reasoning(&self, calls: Calls) -> Result<ReasoningField, Error> {
        let named = ["reasoning_content", "thinking", "reasoning"].map(ReasoningField::Named);
        for field in named {
            if self.exchange(calls, &[ARGUMENT], |turn| field.set(turn, OTHER))?.contains(OTHER) {
                return Ok(field);
            }
        }
        let text = self.exchange(calls, &[ARGUMENT], |turn| ReasoningField::Part.set(turn, OTHER))?;
        // Many templates would print the parts as a list.
        Ok(if text.contains(OTHER) && !text.contains("thinking") { ReasoningField::Part } else { named[0] })
    }
}

impl Capabilities {
    /// `render` takes messages and perhaps tools.
    pub(crate) fn probe(
        source: &str,
        render: impl Fn(&[Value], Option<Value>) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let probe = Probe(render);
        let question = [message("user", QUESTION)];
        let lists_tools = probe.render(&question, Some(function()))?.contains(NAME);
        let exchange = probe.exchange(Calls::default(), &[ARGUMENT], |_| ())?;
        let written = probe.calls()?.filter(|(syntax, _)| lists_tools || syntax.is_writable());
        // Some templates ask for a syntax and leave earlier calls to the client.
        let asked = [&GRANITE, &HERMES].into_iter().find(|syntax| source.contains(syntax.openers[0]));
        let asked = asked.filter(|_| lists_tools && !exchange.contains(ARGUMENT));
        let own = written.map(|(syntax, _)| syntax).or(asked);
        let calls = written.map(|(_, calls)| calls);
        let (user, assistant, system) = (("user", QUESTION), ("assistant", TEXT), ("system", OTHER));
        let (second_user, first_system) = (("user", ARGUMENT), ("system", NAME));
        Ok(Self {
            syntax: own.unwrap_or(&HERMES),
            lists_tools: lists_tools && own.is_some(),
            needs_whole_tools: !probe.render(&question, Some(json!({"name": NAME})))?.contains(NAME),
            calls,
            shows_results: own.is_some()
                && probe.exchange(calls.unwrap_or_default(), &[ARGUMENT], |_| ())?.contains("probe-result"),
            shows_orphans: probe.shows(&[user, assistant, ("tool", ARGUMENT)])?,
            shows_system: probe.shows(&[system, user])?,
            shows_later_system: probe.shows(&[first_system, user, system])?
                && probe.shows(&[first_system, user, assistant, system, second_user])?,
            alternates: !probe.shows(&[user, second_user])?,
            reasoning: probe.reasoning(calls.unwrap_or_default())?,
        })
    }
}

fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

fn function() -> Value {
    let properties = json!({"key": {"type": "string", "description": "A key."}});
    json!({"name": NAME, "description": "A tool.",
           "parameters": {"type": "object", "properties": properties, "required": ["key"]}})
}

/// Whether `text` holds the probe's call in this syntax.
fn reads(syntax: &'static Syntax, text: &str) -> bool {
    let start = match syntax.form {
        Form::Bare => text.split_once("assistant<|end_header_id|>").map(|(_, turn)| turn),
        Form::Harmony => text.split_once("<|start|>assistant").map(|(_, turn)| turn),
        _ => text.find(syntax.openers[0]).map(|start| &text[start..]),
    };
    let tool = Tool { name: NAME.into(), parameters: function()["parameters"].take(), strict: false };
    let mut parser = Parser::new(Markup::spelled(syntax), Opening::Start, vec![tool], false).with_whole_calls();
    match &parser.push(start.unwrap_or_default().as_bytes(), false)[..] {
        [.., Delta::Call { name, .. }, Delta::Arguments { text, .. }] => {
            name == NAME && serde_json::from_str(text).is_ok_and(|found: Value| found == json!({"key": ARGUMENT}))
        }
        _ => false,
    }
}
