//! How a model writes its turn. The parser, the grammar and the writer of calls all go by this one description.
//!
//! In markup, white space with a line end in it stands where a model may put a little white space or none.

pub(crate) mod known;
pub(crate) mod lexemes;
mod write;

use crate::schema::Kind;

/// Slots in markup, for what differs from call to call. They are noncharacters, which no template writes.
pub(crate) const NAME: char = '\u{fdd2}';
pub(crate) const ID: char = '\u{fdd3}';
/// The call's number.
pub(crate) const INDEX: char = '\u{fdd4}';
pub(crate) const SLOTS: [char; 3] = [NAME, ID, INDEX];

pub(crate) const MAX_NAME_BYTES: usize = 256;

#[derive(Clone)]
pub(crate) struct Syntax {
    pub turn: Turn,
    pub calls: CallSyntax,
}

/// The markup of reasoning and text. What a model does not have is empty.
#[derive(Clone, Default)]
pub(crate) struct Turn {
    pub think: [String; 2],
    /// Whether the template knows of reasoning. Its usual tags are looked for even if not.
    pub reasons: bool,
    /// Whether a turn without reasoning starts with the closing tag alone.
    pub closes_unopened: bool,
    /// Each may start the text.
    pub text_opens: Vec<String>,
    pub text_close: String,
    /// Some if reasoning, text and calls are each a message of its own.
    pub messages: Option<Messages>,
    /// What may stand before the token that ends the turn.
    pub ending: String,
}

#[derive(Clone)]
pub(crate) struct Messages {
    pub start: String,
    /// Whether the prompt has already started the first.
    pub is_first_begun: bool,
    /// Whether their headers are Harmony's, whose fields come in any order.
    pub has_channels: bool,
}

/// Calls are `section[0]`, each call with `separator` between, and `section[1]`. A call is `call[0]`, `head`, its
/// arguments in their envelope, and `call[1]`.
#[derive(Clone, Default)]
pub(crate) struct CallSyntax {
    pub section: [String; 2],
    pub call: [String; 2],
    /// None if a turn has only one call.
    pub separator: Option<String>,
    /// With slots.
    pub head: String,
    pub envelope: Option<Envelope>,
    pub arguments: Arguments,
    /// Whether keys come in alphabetical order rather than in the schema's.
    pub sorts_keys: bool,
    pub ids: Ids,
    /// What starts a call in the midst of text. The first is the usual one, and the calls' markup begins with it.
    pub openers: Vec<String>,
    /// What models write after a call, besides its markup.
    pub strays: Vec<String>,
}

/// A JSON object that holds the name and the arguments.
#[derive(Clone)]
pub(crate) struct Envelope {
    /// Before and after the arguments, with slots.
    pub text: [String; 2],
    pub name_key: String,
    pub arguments_key: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Ids {
    #[default]
    Any,
    /// Nine letters or digits.
    Short,
    /// `functions.f:0`
    Named,
}

#[derive(Clone, Default)]
pub(crate) enum Arguments {
    #[default]
    Json,
    IndentedJson,
    Literals(Literals),
    Tags(Box<Tags>),
}

/// Bare keys, and values as in a programming language: `(a='b', c=[1])`.
#[derive(Clone)]
pub(crate) struct Literals {
    pub brackets: [char; 2],
    pub assign: char,
    pub quotes: Quotes,
}

/// How strings are written.
#[derive(Clone, Default, PartialEq)]
pub(crate) enum Quotes {
    #[default]
    Json,
    /// In either quote. `True`, `False` and `None` come with these.
    Python,
    /// With this on both sides and no escapes. Keys are then bare at every depth.
    Marker(String),
}

/// Keys and values in tags. Strings have no quotes.
#[derive(Clone)]
pub(crate) struct Tags {
    pub key_open: String,
    /// Before the `key_open` of each pair but the first.
    pub separator: String,
    /// Between a key and its value, for each of `KINDS`. They differ if the markup tells the type.
    pub opens: [String; 6],
    /// What stands before and after a value and is no part of it.
    pub padding: [String; 2],
    pub close: String,
    /// Some if the key comes again after `close`, and then this.
    pub after_key: Option<String>,
    /// Around a string that may hold markup, as CDATA does.
    pub escape: Option<[String; 2]>,
    /// Some if objects and lists are tags too. It is the key of a list's items.
    pub item: Option<String>,
    /// Within lists and objects.
    pub quotes: Quotes,
}

impl Tags {
    pub(crate) const KINDS: [Kind; 6] =
        [Kind::String, Kind::Integer, Kind::Boolean, Kind::Null, Kind::Array, Kind::Object];

    pub(crate) fn open(&self, kind: Kind) -> &str {
        let kind = if kind == Kind::Fraction { Kind::Integer } else { kind };
        &self.opens[Self::KINDS.iter().position(|known| *known == kind).unwrap_or_default()]
    }

    pub(crate) fn marks_strings(&self) -> bool {
        !self.opens[1..].contains(&self.opens[0])
    }

    pub(crate) fn key_close(&self) -> &str {
        lexemes::split(self.opens[0].trim_start()).first().copied().unwrap_or_default()
    }
}

impl Turn {
    pub(crate) fn has_channels(&self) -> bool {
        self.messages.as_ref().is_some_and(|messages| messages.has_channels)
    }
}

impl CallSyntax {
    /// Empty if a call can stand only at the start of a turn or a message.
    pub(crate) fn opener(&self) -> &str {
        self.openers.first().map_or("", String::as_str)
    }

    /// Whether nothing but a tool's name tells a call from an answer in JSON.
    pub(crate) fn is_bare(&self) -> bool {
        self.openers.is_empty() && self.head.is_empty()
    }

    /// Each of them ends a call's arguments, since models leave the others out.
    pub(crate) fn closers(&self) -> impl Iterator<Item = &str> {
        let last_tag = lexemes::split(&self.call[1]).into_iter().rfind(|lexeme| lexemes::is_tag(lexeme));
        self.call[1].split_whitespace().chain(last_tag)
    }
}

impl Syntax {
    /// Every piece of markup.
    pub(crate) fn texts(&self) -> Vec<&String> {
        let Self { turn, calls } = self;
        let mut texts = vec![&turn.text_close, &turn.ending, &calls.head];
        texts.extend([&turn.think, &calls.section, &calls.call].into_iter().flatten());
        texts.extend([&turn.text_opens, &calls.openers, &calls.strays].into_iter().flatten());
        texts.extend(turn.messages.iter().map(|messages| &messages.start).chain(&calls.separator));
        texts.extend(calls.envelope.iter().flat_map(|envelope| &envelope.text));
        match &calls.arguments {
            Arguments::Literals(Literals { quotes: Quotes::Marker(quote), .. }) => texts.push(quote),
            Arguments::Tags(tags) => {
                texts.extend([&tags.key_open, &tags.separator, &tags.close].into_iter().chain(&tags.opens));
                texts.extend(tags.escape.iter().flatten().chain(&tags.after_key));
            }
            _ => {}
        }
        texts
    }
}

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/@+".contains(character)
}

/// Whether every syntax can write this as a tool's name.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_name_character)
}

/// Where in its turn a prompt leaves the model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    Start,
    Reasoning,
    /// In the midst of its text.
    Text,
}
