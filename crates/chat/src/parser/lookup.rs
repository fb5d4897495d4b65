//! What the parser looks for, worked out from a model's markup.

use std::sync::Arc;

use super::head::Pattern;
use crate::markup::{Letter, Markup};
use crate::syntax::Syntax;
use crate::syntax::known::CHANNEL;
use crate::syntax::lexemes::units;

pub(super) struct Lookup {
    pub markup: Arc<Markup>,
    pub markers: Vec<Marker>,
    pub head: Pattern,
    /// Each ends a call's arguments.
    pub closers: Vec<String>,
}

pub(super) struct Marker {
    pub letters: Vec<Letter>,
    pub action: Action,
    pub places: &'static [Place],
}

/// Where in an answer a marker may count.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// Of the turn or of a message.
    Start,
    Reasoning,
    Text,
    AfterCall,
}

/// What a marker does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Enter(Place),
    /// Starts the header of a Harmony message.
    Header,
    Call,
    Skip,
}

const OUTSIDE_REASONING: &[Place] = &[Place::Start, Place::Text, Place::AfterCall];

impl Lookup {
    pub(super) fn new(markup: Arc<Markup>, has_tools: bool) -> Self {
        let Syntax { turn, calls } = &markup.syntax;
        let mut markers = Vec::new();
        let mut add = |text: &str, action, places| {
            let letters = markup.letters(text.trim_start());
            if !letters.is_empty() && (has_tools || action != Action::Call) {
                markers.push(Marker { letters, action, places });
            }
        };
        if turn.has_channels() {
            for text in calls.strays.iter().map(String::as_str).chain([CHANNEL]) {
                add(text, Action::Header, &[Place::Start, Place::Reasoning, Place::Text, Place::AfterCall]);
            }
        } else {
            add(&turn.think[0], Action::Enter(Place::Reasoning), &[Place::Start]);
            add(&turn.think[1], Action::Enter(Place::Start), &[Place::Reasoning]);
            if turn.closes_unopened {
                add(&turn.think[1], Action::Skip, &[Place::Start]);
            }
            calls.openers.iter().for_each(|opener| add(opener, Action::Call, OUTSIDE_REASONING));
            let mut after_call = vec![&calls.call[1], &calls.section[1]];
            if let Some(messages) = &turn.messages {
                // Spelled within text, it is markup only if a call follows.
                let in_text =
                    if markup.starts_special(&messages.start) { Action::Enter(Place::Start) } else { Action::Call };
                add(&messages.start, in_text, &[Place::Text]);
                add(&messages.start, Action::Enter(Place::Start), &[Place::Start, Place::AfterCall]);
                turn.text_opens.iter().for_each(|open| add(open, Action::Enter(Place::Text), &[Place::Start]));
            } else {
                turn.text_opens.iter().for_each(|open| add(open, Action::Skip, OUTSIDE_REASONING));
                after_call.extend(&calls.separator);
            }
            [&turn.text_close, &turn.ending].into_iter().for_each(|text| add(text, Action::Skip, OUTSIDE_REASONING));
            for word in after_call.into_iter().chain(&calls.strays).flat_map(|text| text.split_whitespace()) {
                // A word between two tags is no markup without them.
                let parts = units(word).into_iter().filter(|unit| !unit.starts_with(char::is_alphanumeric));
                parts.chain([word]).for_each(|text| add(text, Action::Skip, &[Place::AfterCall]));
            }
        }
        let (head, closers) = (Pattern::new(calls), calls.closers().map(str::to_owned).collect());
        Self { markup, markers, head, closers }
    }

    /// Whether a call that has no opener may start here with this character.
    pub(super) fn may_start_call(&self, place: Place, character: char) -> bool {
        let Syntax { turn, calls } = &self.markup.syntax;
        let is_place = match place {
            Place::Start => calls.openers.is_empty(),
            Place::AfterCall => calls.call[0].is_empty() && turn.messages.is_none(),
            Place::Reasoning | Place::Text => false,
        };
        is_place && !turn.has_channels() && (!calls.head.is_empty() || character == '{')
    }
}
