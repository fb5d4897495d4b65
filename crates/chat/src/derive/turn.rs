//! The markup of reasoning and text, and where in a turn the calls start.

use pyrosome_vocab::Vocabulary;

use super::Samples;
use crate::probe::{PAIRS, TEXT, THOUGHT};
use crate::syntax::lexemes::{self, common_prefix, is_tag};
use crate::syntax::{Messages, Turn};

/// `known` holds where the samples show nothing. Also returns the sample of calls from where they start.
pub(super) fn derive<'s>(samples: &'s Samples, known: Turn, vocabulary: &Vocabulary) -> Option<(Turn, &'s str)> {
    let Samples { prompt, answer: [before_text, after_text], calls, .. } = samples;
    // What an answer and a call both start with.
    let mut header = common_prefix(before_text, calls);
    if prompt.len() > header.len() && before_text.starts_with(prompt) && calls.starts_with(prompt) {
        header = prompt;
    }
    let (mut turn, calls) = in_messages(samples, header, &known).or_else(|| in_one_piece(samples, header, known))?;
    let rest = after_text.trim_start();
    let rest = if turn.messages.is_some() { rest } else { rest.strip_prefix(&turn.text_close).unwrap_or(rest) };
    // Spelled markup may as well be the model's text.
    let is_special = |tag: &&str| vocabulary.special_texts().any(|special| tag.starts_with(special));
    turn.ending = first_tag(samples.before_end_token(rest)).filter(is_special).unwrap_or_default().to_owned();
    Some((turn, calls))
}

/// None unless the header's last part comes again within a turn, each time before what tells the kind of a message.
fn in_messages<'s>(samples: &'s Samples, mut header: &'s str, known: &Turn) -> Option<(Turn, &'s str)> {
    let last_tag = lexemes::tags(header).next_back().map(|(start, _)| start);
    let last_part = last_tag.max(header.rfind('\n').map(|line_end| line_end + 1))?;
    let is_first_begun = samples.prompt.len() > last_part && header.starts_with(&samples.prompt);
    if is_first_begun {
        header = &samples.prompt;
    }
    let (start, text_open) = (&header[last_part..], &samples.answer[0][header.len()..]);
    let turn_of = |sample: &'s String| Some(sample.strip_prefix(header)?.rsplit_once(PAIRS[0][1])?.0);
    let turns = [&samples.calls, &samples.text_and_call, &samples.reasoning_and_call].map(turn_of);
    if start.trim().is_empty()
        || text_open.trim().is_empty()
        || !turns.iter().flatten().any(|turn| turn.contains(start))
    {
        return None;
    }
    let around = |turn: Option<&str>, word| {
        let (open, rest) = turn?.split_once(word)?;
        Some([open, rest.split_once(start)?.0].map(str::to_owned))
    };
    let text = around(turns[1], TEXT);
    let think = around(turns[2], THOUGHT).filter(|tags| tags.iter().all(|tag| !tag.trim().is_empty()));
    let mut text_opens = vec![text_open.to_owned()];
    text_opens.extend(text.iter().map(|[open, _]| open.clone()).filter(|open| open != text_open && !open.is_empty()));
    let turn = Turn {
        text_opens,
        text_close: text.as_ref().or(think.as_ref()).map(|[_, close]| close.clone()).unwrap_or_default(),
        messages: Some(Messages { start: start.into(), is_first_begun, has_channels: false }),
        reasons: think.is_some(),
        think: think.unwrap_or_else(|| known.think.clone()),
        ..Turn::default()
    };
    Some((turn, &samples.calls[header.len()..]))
}

fn in_one_piece<'s>(samples: &'s Samples, header: &str, mut turn: Turn) -> Option<(Turn, &'s str)> {
    let [before_text, after_text] = &samples.answer;
    if let Some(think) = think_tags(samples) {
        (turn.think, turn.reasons) = (think.map(str::to_owned), true);
    }
    let [open, close] = &turn.think;
    turn.closes_unopened = before_text.contains(close) && !before_text.contains(open);
    // Many templates write an empty think block where there was no reasoning.
    let start = |before: &str| before.rfind(close).map_or(header.len(), |start| start + close.len());
    let text_open = before_text[start(before_text)..].trim();
    let mut calls = samples.calls[start(samples.calls.split(PAIRS[0][1]).next()?)..].trim_start();
    if first_tag(text_open) == Some(text_open) {
        turn.text_opens = vec![text_open.to_owned()];
        turn.text_close = first_tag(samples.before_end_token(after_text)).unwrap_or_default().to_owned();
        calls = calls.strip_prefix(&[text_open, &turn.text_close].concat()).unwrap_or(calls);
    }
    Some((turn, calls))
}

fn think_tags<'s>(samples: &'s Samples) -> Option<[&'s str; 2]> {
    let (before, after) = samples.reasoning_and_call.split_once(THOUGHT)?;
    let lexemes = lexemes::split(before);
    let start = lexemes[..lexemes.iter().rposition(|lexeme| is_tag(lexeme))?].iter().map(|lexeme| lexeme.len()).sum();
    let (open, close) = (before.split_at(start).1.trim_end(), first_tag(after)?);
    // Reasoning with no tags of its own follows the turn's header, as text does.
    (!samples.answer[0].contains(open) || samples.answer[0].contains(close)).then_some([open, close])
}

/// None if anything but white space stands before it.
fn first_tag(text: &str) -> Option<&str> {
    lexemes::split(text.trim_start()).first().copied().filter(|lexeme| is_tag(lexeme))
}
