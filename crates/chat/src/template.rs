use std::io::{self, Write};

use minijinja::{Environment, ErrorKind};
use pyrosome_vocab::{Span, Vocabulary};
use serde_json::{Map, Value};

use crate::jinja::{self, Refusal};
use crate::literal::{self, MARK, Marker};
use crate::{Conversation, Error, Parser};

const NAME: &str = "chat template";
const MAX_PROMPT_BYTES: usize = 8 << 20;
const MAX_REASON_CHARACTERS: usize = 500;

/// A model's chat template.
pub struct Template {
    environment: Environment<'static>,
    marker: Marker,
    reasons: bool,
}

/// All that is needed to generate and read one answer.
pub struct Prepared {
    pub spans: Vec<Span>,
    /// In llguidance's Lark syntax.
    pub grammar: Option<String>,
    pub parser: Parser,
}

impl Template {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, Error> {
        let source = vocabulary.chat_template.as_deref().filter(|source| !source.trim().is_empty());
        let mut environment = jinja::environment();
        environment
            .add_template_owned(NAME, jinja::prepare(source.ok_or(Error::NoTemplate)?))
            .map_err(|error| Error::InvalidTemplate { reason: one_line(&error) })?;
        for (name, token) in [("bos_token", &vocabulary.bos_token), ("eos_token", &vocabulary.eos_token)] {
            if let Some(token) = token {
                environment.add_global(name, token.clone());
            }
        }
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        let marker = Marker::new(vocabulary).map_err(|error| Error::InvalidTemplate { reason: one_line(&error) })?;
        Ok(Self { environment, marker, reasons: source.is_some_and(|source| source.contains("think")) })
    }

    /// Whether the template has a form of its own for tools. Any other gets them in its system prompt.
    pub fn supports_tools(&self) -> bool {
        self.environment.get_template(NAME).is_ok_and(|template| template.source().contains("tools"))
    }

    pub fn supports_reasoning(&self) -> bool {
        self.reasons
    }

    pub fn prepare(&self, conversation: &Conversation) -> Result<Prepared, Error> {
        let mut arguments = conversation.template_arguments.clone();
        if !conversation.tools.is_empty() {
            arguments.insert("tools".into(), conversation.tools.clone().into());
        }
        Ok(Prepared { spans: self.render(&conversation.messages, &arguments)?, grammar: None, parser: Parser::plain() })
    }

    /// The prompt for the assistant's next turn. `arguments` are further variables of the template, such as `tools`.
    /// Special-token text in the messages or arguments comes out in literal spans.
    pub fn render(&self, messages: &[Value], arguments: &Map<String, Value>) -> Result<Vec<Span>, Error> {
        let mut variables: Map<String, Value> =
            arguments.iter().map(|(name, value)| (name.clone(), self.marker.mark(value))).collect();
        variables.insert("messages".into(), messages.iter().map(|message| self.marker.mark(message)).collect());
        variables.insert("add_generation_prompt".into(), true.into());
        let mut output = BoundedOutput(Vec::new());
        let template = self.environment.get_template(NAME).map_err(|error| explain(&error))?;
        template.render_captured_to(&variables, &mut output).map_err(|error| explain(&error))?;
        Ok(literal::spans(&String::from_utf8_lossy(&output.0)))
    }
}

struct BoundedOutput(Vec<u8>);

impl Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn explain(error: &minijinja::Error) -> Error {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return Error::Refused { reason: one_line(refusal) };
    }
    match error.kind() {
        ErrorKind::OutOfFuel => Error::Endless,
        ErrorKind::WriteFailure => Error::TooLong { limit: MAX_PROMPT_BYTES },
        _ => Error::Failed { reason: one_line(error) },
    }
}

fn one_line(error: &impl ToString) -> String {
    let words = error.to_string().replace(MARK, "").split_whitespace().collect::<Vec<_>>().join(" ");
    words.chars().take(MAX_REASON_CHARACTERS).collect()
}
