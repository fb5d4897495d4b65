//! The syntaxes that no rendering shows: of templates that leave earlier calls or reasoning to the client, and
//! Harmony, whose models order a header's fields otherwise than their template.

use pyrosome_vocab::Vocabulary;

use super::{Arguments, CallSyntax, Envelope, Literals, Messages, NAME, Quotes, Syntax, Turn};

pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const MESSAGE: &str = "<|message|>";

/// The first is also looked for where a template has none.
const THINK_TAGS: [[&str; 2]; 6] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<seed:think>", "</seed:think>"],
    ["<mm:think>", "</mm:think>"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
    ["<|channel>thought", "<channel|>"],
];

fn owned<const N: usize>(texts: [&str; N]) -> [String; N] {
    texts.map(str::to_owned)
}

/// By the tags that a template's source mentions.
pub(crate) fn turn(source: &str) -> Turn {
    let think = THINK_TAGS.into_iter().find(|[_, close]| source.contains(close)).unwrap_or(THINK_TAGS[0]);
    let turn = Turn { think: owned(think), reasons: think.iter().any(|tag| source.contains(tag)), ..Turn::default() };
    match source.contains("<response></response>") {
        true => Turn { text_opens: vec!["<response>".into()], text_close: "</response>".into(), ..turn },
        false => turn,
    }
}

/// For a template that lists tools and writes no calls, by the tag that its source or its vocabulary has for them.
pub(crate) fn calls(source: &str, vocabulary: &Vocabulary) -> Option<CallSyntax> {
    let has_token = |text: &str| (0..vocabulary.size() as u32).any(|token| vocabulary.bytes(token) == text.as_bytes());
    let in_source = [granite(), hermes()].into_iter().find(|calls| source.contains(calls.opener()));
    in_source.or_else(|| Some(liquid()).filter(|calls| has_token(calls.opener())))
}

/// Also what a model with no syntax of its own is asked for.
pub(crate) fn hermes() -> CallSyntax {
    let text = [format!(r#"{{"name": "{NAME}", "arguments": "#), "}".into()];
    CallSyntax {
        call: owned(["<tool_call>\n", "\n</tool_call>"]),
        separator: Some("\n".into()),
        envelope: Some(Envelope { text, name_key: "name".into(), arguments_key: "arguments".into() }),
        openers: vec!["<tool_call>".into()],
        ..CallSyntax::default()
    }
}

fn granite() -> CallSyntax {
    CallSyntax {
        section: owned(["<|tool_call|>[", "]"]),
        separator: Some(", ".into()),
        envelope: hermes().envelope,
        openers: owned(["<|tool_call|>", "<tool_call>"]).into(),
        strays: vec!["</tool_call>".into()],
        ..CallSyntax::default()
    }
}

/// That of LFM2.
fn liquid() -> CallSyntax {
    CallSyntax {
        section: owned(["<|tool_call_start|>[", "]<|tool_call_end|>"]),
        separator: Some(", ".into()),
        head: NAME.into(),
        arguments: Arguments::Literals(Literals { brackets: ['(', ')'], assign: '=', quotes: Quotes::Python }),
        openers: vec!["<|tool_call_start|>".into()],
        ..CallSyntax::default()
    }
}

pub(crate) fn harmony(several_calls: bool) -> Syntax {
    let (start, end) = ("<|start|>assistant", "<|end|>");
    let turn = Turn {
        think: [format!("{CHANNEL}analysis{MESSAGE}"), end.into()],
        reasons: true,
        text_opens: ["", " <|constrain|>json"].map(|kind| format!("{CHANNEL}final{kind}{MESSAGE}")).into(),
        text_close: end.into(),
        messages: Some(Messages { start: start.into(), is_first_begun: true, has_channels: true }),
        ..Turn::default()
    };
    let calls = CallSyntax {
        separator: several_calls.then(|| [end, start].concat()),
        head: format!(" to=functions.{NAME}"),
        strays: owned([end, "<|start|>", "<|call|>", "<|return|>"]).into(),
        ..CallSyntax::default()
    };
    Syntax { turn, calls }
}
