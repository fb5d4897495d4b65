//! The markup around arguments. What stands between two calls ends the one and starts the other, so comparing it with
//! what stands before the first and after the last tells a call's own markup from that of the section.

use serde_json::{Deserializer, Map, Value, json};

use super::{Samples, arguments};
use crate::probe::{IDS, PAIRS, TOOL};
use crate::syntax::lexemes::{self, before_tag, common_prefix, common_suffix, through_first_tag, through_last_tag};
use crate::syntax::{Arguments, CallSyntax, Envelope, ID, INDEX, Ids, NAME, SLOTS};

/// `written` starts with the calls.
pub(super) fn derive(written: &str, samples: &Samples, in_messages: bool) -> Option<CallSyntax> {
    let (arguments, arguments_text) = arguments::derive(written, &samples.kinds)?;
    let pieces: Vec<String> = written.split(arguments_text).map(with_slots).collect();
    let (mut before, mut between, mut after) = match &pieces[..] {
        [before, after] => (&**before, None, &**after),
        [before, between, after] => (&**before, Some(&**between), &**after),
        _ => return None,
    };
    let envelope = envelope(before, after).filter(|_| matches!(arguments, Arguments::Json | Arguments::IndentedJson));
    if let Some(Envelope { text: [start, end], .. }) = &envelope {
        (before, after) = (before.strip_suffix(start)?, after.strip_prefix(end)?);
        between = match between {
            Some(between) => Some(between.strip_prefix(end)?.strip_suffix(start)?),
            None => None,
        };
    }
    let (before, slots) = before.split_at(before.find(SLOTS).unwrap_or(before.len()));
    let turn_ends = samples.turn_ends();
    let is_past =
        |tag: &str| turn_ends.contains(&tag) || !(samples.last_calls.is_empty() || samples.last_calls.contains(tag));
    let after = before_tag(samples.before_end_token(after), is_past);

    let (mut section, mut lead, mut separator) = (["", ""], before, None);
    let mut close = through_last_tag(after).trim_end();
    if let Some(between) = between {
        let between = between.strip_suffix(slots)?;
        close = through_last_tag(common_prefix(between, after)).trim_end();
        lead = common_suffix(before, &between[close.len()..]);
        if lead.trim_start() != before.trim_start() {
            lead = lead.trim_start();
            section = [&before[..before.len() - lead.len()], through_first_tag(&after[close.len()..]).trim_end()];
        }
        separator = Some(&between[close.len()..between.len() - lead.len()]);
    }
    if [close, section[1], separator.unwrap_or_default()].concat().contains(SLOTS) {
        return None;
    }
    // Within a section, or at a message's start, a call needs no opener of its own.
    let is_placed = if section[0].is_empty() { in_messages } else { !lead.contains('<') };
    let open = if is_placed { "" } else { opener(lead, &turn_ends) };
    let head = [&lead[open.len()..], slots].concat();
    // Models often leave out the outer tags.
    let inner = lead[open.len()..].trim();
    let is_inner_tag = matches!(arguments, Arguments::Tags(_)) && !open.is_empty() && inner.starts_with('<');
    let openers = [opener(section[0], &turn_ends), open, if is_inner_tag { inner } else { "" }];
    let mut calls = CallSyntax {
        section: section.map(str::to_owned),
        call: [open, close].map(str::to_owned),
        separator: separator.map(str::to_owned),
        envelope,
        sorts_keys: arguments_text.find(PAIRS[1][0]) < arguments_text.find(PAIRS[0][0]),
        ids: if head.contains(&format!("functions.{NAME}:{INDEX}")) { Ids::Named } else { Ids::Any },
        head,
        arguments,
        openers: openers.into_iter().filter(|opener| !opener.is_empty()).map(str::to_owned).collect(),
        strays: Vec::new(),
    };
    // Llama's template takes one call, but its models write several.
    if calls.is_bare() {
        calls.strays = vec![";".into(), ",".into()];
    }
    Some(calls)
}

/// The markup up to its first tag that does not also end a turn, or else all of it.
fn opener<'m>(markup: &'m str, turn_ends: &[&str]) -> &'m str {
    let own = lexemes::tags(markup).find(|(_, tag)| !turn_ends.contains(tag));
    own.map_or(markup.trim_end(), |(start, tag)| &markup[..start + tag.len()])
}

fn with_slots(text: &str) -> String {
    let text = IDS.iter().fold(text.replace(TOOL, &NAME.to_string()), |text, id| text.replace(id, &ID.to_string()));
    let index = INDEX.to_string();
    let is_number = |lexeme: &str| lexeme.bytes().all(|byte| byte.is_ascii_digit());
    lexemes::split(&text).into_iter().map(|lexeme| if is_number(lexeme) { &index } else { lexeme }).collect()
}

/// The JSON object around the arguments, if the name is a value in it.
fn envelope(before: &str, after: &str) -> Option<Envelope> {
    let start = &before[before.rfind('{')?..];
    let text = format!("{start}{{}}{after}");
    let mut objects = Deserializer::from_str(&text).into_iter::<Map<String, Value>>();
    let object = objects.next()?.ok()?;
    let key_of = |wanted: Value| object.iter().find(|(_, value)| **value == wanted).map(|(key, _)| key.clone());
    let end = text.get(start.len() + "{}".len()..objects.byte_offset())?;
    Some(Envelope {
        text: [start, end].map(str::to_owned),
        name_key: key_of(json!(NAME))?,
        arguments_key: key_of(json!({}))?,
    })
}
