//! What a template can do and how it wants its messages, found by rendering small conversations with it.

use pyrosome_vocab::Vocabulary;
use serde_json::{Value, json};

use crate::probe::{
    Calls, Exchange, FOLLOW_UP, PAIRS, Probe, QUESTION, RESULT, ReasoningField, TEXT, THOUGHT, TOOL, function,
};
use crate::syntax::{Syntax, known};
use crate::{Error, derive};

pub(crate) struct Capabilities {
    pub syntax: Syntax,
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
    /// Whether it fails on a message of the assistant that lacks that field.
    pub needs_reasoning: bool,
}

impl Capabilities {
    /// `render` takes the template's variables.
    pub(crate) fn probe(
        source: &str,
        vocabulary: &Vocabulary,
        render: &dyn Fn(Value) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let (user, assistant, second_user) = (("user", QUESTION), ("assistant", TEXT), ("user", FOLLOW_UP));
        let (system, first_system) = (("system", THOUGHT), ("system", TOOL));
        let talks = |needs_reasoning| Probe { render, needs_reasoning }.shows(&[user, assistant, second_user]);
        let needs_reasoning = !talks(false)? && talks(true)?;
        let probe = Probe { render, needs_reasoning };

        let lists_tools = probe.lists(function())?;
        let shapes = shapes(&probe)?;
        let mut written = None;
        for &shape in &shapes {
            let reasoning = reasoning(&probe, shape)?;
            let derived = derive::syntax(&probe, shape, reasoning, source, vocabulary)?;
            written = derived.filter(|(syntax, _)| lists_tools || syntax.turn.messages.is_none());
            if written.is_some() {
                break;
            }
        }
        let calls = written.as_ref().map(|(_, calls)| *calls);
        let known = |calls| Syntax { turn: known::turn(source), calls };
        let asked =
            || (lists_tools && shapes.is_empty()).then(|| known::calls(source, vocabulary)).flatten().map(known);
        let own = written.map(|(syntax, _)| syntax).or_else(asked);
        Ok(Self {
            lists_tools: lists_tools && own.is_some(),
            needs_whole_tools: !probe.lists(json!({"name": TOOL}))?,
            calls,
            shows_results: own.is_some() && probe.exchange(&Exchange::new(calls.unwrap_or_default()))?.contains(RESULT),
            shows_orphans: probe.shows(&[user, assistant, ("tool", RESULT)])?,
            shows_system: probe.shows(&[system, user])?,
            shows_later_system: probe.shows(&[first_system, user, system])?
                && probe.shows(&[first_system, user, assistant, system, second_user])?,
            alternates: !probe.shows(&[user, second_user])?,
            reasoning: reasoning(&probe, calls.unwrap_or_default())?,
            needs_reasoning,
            syntax: own.unwrap_or_else(|| known(known::hermes())),
        })
    }
}

/// The shapes of a message in which the template shows a call, the likeliest first.
fn shapes(probe: &Probe) -> Result<Vec<Calls>, Error> {
    let mut shown = Vec::new();
    for (string_arguments, null_content) in [(false, false), (false, true), (true, false), (true, true)] {
        let shape = Calls { string_arguments, null_content, ..Calls::default() };
        let text = probe.exchange(&Exchange::new(shape))?;
        // The wrong content shows as more text: an empty turn, or "None".
        shown.extend(text.contains(PAIRS[0][1]).then(|| ((string_arguments, text.replace(' ', "").len()), shape)));
    }
    shown.sort_by_key(|(order, _)| *order);
    Ok(shown.into_iter().map(|(_, shape)| shape).collect())
}

fn reasoning(probe: &Probe, shape: Calls) -> Result<ReasoningField, Error> {
    let render = |field| probe.exchange(&Exchange { reasoning: Some(field), ..Exchange::new(shape) });
    for field in [ReasoningField::USUAL, ReasoningField::Named("thinking"), ReasoningField::Named("reasoning")] {
        if render(field)?.contains(THOUGHT) {
            return Ok(field);
        }
    }
    let text = render(ReasoningField::Part)?;
    // Many templates would print the parts as a list.
    Ok(if text.contains(THOUGHT) && !text.contains("thinking") { ReasoningField::Part } else { ReasoningField::USUAL })
}
