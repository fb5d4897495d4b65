//! Finds a model's syntax in what its template renders. The probe's words show where names, keys and values stand, and
//! all around them is markup. A syntax counts only if its parser reads the rendered calls back.

mod arguments;
mod calls;
mod turn;

use std::sync::Arc;

use pyrosome_vocab::Vocabulary;
use serde_json::Value;

use crate::Error;
use crate::markup::Markup;
use crate::parser::{Delta, Parser};
use crate::probe::{self, Calls, Exchange, FOLLOW_UP, IDS, PAIRS, Probe, RESULT, ReasoningField, TEXT, TOOL};
use crate::schema::Tool;
use crate::syntax::known::{self, CHANNEL};
use crate::syntax::{Ids, Opening, Syntax, lexemes};

/// Of all markup together. The parser's work on each character grows with it.
const MAX_MARKUP_BYTES: usize = 2048;
const MAX_HEAD_UNITS: usize = 16;
/// Of those that follow an answer, so many may end its turn and start the user's.
const TAGS_BETWEEN_TURNS: usize = 4;

/// What follows the question in each of some prompts.
struct Samples<'v> {
    /// With no answer yet.
    prompt: String,
    /// Before and after the text of an answer, up to the next question.
    answer: [String; 2],
    /// Two calls, or one if the template takes no more, up to the first result.
    calls: String,
    /// The same calls as the last message.
    last_calls: String,
    text_and_call: String,
    reasoning_and_call: String,
    /// A call with a value of each kind.
    kinds: String,
    end_tokens: Vec<&'v str>,
}

impl Samples<'_> {
    /// The tags between an answer and the next question.
    fn turn_ends(&self) -> Vec<&str> {
        let tags = lexemes::split(&self.answer[1]).into_iter().filter(|lexeme| lexemes::is_tag(lexeme));
        tags.take(TAGS_BETWEEN_TURNS).collect()
    }

    fn before_end_token<'t>(&self, text: &'t str) -> &'t str {
        &text[..self.end_tokens.iter().filter_map(|token| text.find(token)).min().unwrap_or(text.len())]
    }
}

/// The syntax of the calls that the template writes for messages of this shape, and all that is known of the shape.
pub(crate) fn syntax(
    probe: &Probe,
    mut shape: Calls,
    reasoning: ReasoningField,
    source: &str,
    vocabulary: &Vocabulary,
) -> Result<Option<(Syntax, Calls)>, Error> {
    let count = |text: &str| text.matches(PAIRS[0][1]).count();
    let before_result = |text: String| text.split(RESULT).next().unwrap_or_default().to_owned();
    let mut two = Exchange { ids: IDS.map(str::to_owned).into(), ..Exchange::new(shape) };
    let mut calls = probe.exchange(&two)?;
    // Some of Kimi's templates write only the id, and count on the name being in it.
    if count(&calls) > 0 && !before_result(calls.clone()).contains(TOOL) {
        two.ids = (0..2).map(|index| format!("functions.{TOOL}:{index}")).collect();
        calls = probe.exchange(&two)?;
    }
    let one = Exchange { ids: two.ids[..1].to_vec(), ..two.clone() };
    let text_and_call = probe.exchange(&Exchange { text: TEXT, ..one.clone() })?;
    (shape.several, shape.with_text) = (count(&calls) == 2, count(&text_and_call) == 1);
    let calls = before_result(if shape.several { calls } else { probe.exchange(&one)? });
    if calls.contains(&format!("to=functions.{TOOL}")) && calls.contains(CHANNEL) {
        return Ok(Some((known::harmony(shape.several), shape)));
    }

    let answer = probe.after_question(&[("assistant", TEXT), ("user", FOLLOW_UP)])?;
    let answer = answer.split(FOLLOW_UP).next().and_then(|turn| turn.split_once(TEXT));
    let Some(answer) = answer.map(|(before, after)| [before, after].map(str::to_owned)) else { return Ok(None) };
    let end_tokens = vocabulary.end_tokens.iter().filter_map(|&token| str::from_utf8(vocabulary.bytes(token)).ok());
    let samples = Samples {
        prompt: probe.after_question(&[])?,
        answer,
        calls,
        last_calls: probe
            .exchange(&Exchange { has_results: false, ..if shape.several { two } else { one.clone() } })?,
        text_and_call,
        reasoning_and_call: probe.exchange(&Exchange { reasoning: Some(reasoning), ..one.clone() })?,
        kinds: probe.exchange(&Exchange { arguments: arguments::of_each_kind(), ..one.clone() })?,
        end_tokens: end_tokens.filter(|token| !token.is_empty()).collect(),
    };
    let Some(mut syntax) = from_samples(&samples, source, vocabulary) else { return Ok(None) };
    let long_id = Exchange { ids: vec!["probe-long-identifier".into()], ..one };
    if count(&probe.exchange(&long_id)?) == 0 {
        syntax.calls.ids = Ids::Short;
    }
    Ok(Some((syntax, shape)))
}

fn from_samples(samples: &Samples, source: &str, vocabulary: &Vocabulary) -> Option<Syntax> {
    let (turn, written) = turn::derive(samples, known::turn(source), vocabulary)?;
    let calls = calls::derive(written, samples, turn.messages.is_some())?;
    let units = lexemes::units(&[&*calls.section[0], &calls.call[0], &calls.head].concat()).len();
    let syntax = Syntax { turn, calls };
    let bytes: usize = syntax.texts().into_iter().map(String::len).sum();
    (bytes <= MAX_MARKUP_BYTES && units <= MAX_HEAD_UNITS && reads_back(&syntax, written)).then_some(syntax)
}

fn reads_back(syntax: &Syntax, written: &str) -> bool {
    let tool = Tool {
        name: TOOL.into(),
        parameters: probe::function()["parameters"].take(),
        strict: false,
        needs_grammar: false,
    };
    let markup = Arc::new(Markup::spelled(syntax.clone()));
    let mut parser = Parser::new(markup, Opening::Start, vec![tool], true).with_whole_calls();
    let deltas = parser.push(written.as_bytes(), false);
    let is_sound = |call: &&[Delta]| match call {
        [Delta::Call { name, .. }, Delta::Arguments { text, .. }] => {
            name == TOOL && serde_json::from_str(text).is_ok_and(|found: Value| found == probe::arguments())
        }
        _ => false,
    };
    deltas.chunks(2).take_while(is_sound).count() == written.matches(PAIRS[0][1]).count()
}
