//! The ways in which model families write tool calls and reasoning.

use pyrosome_vocab::Vocabulary;

/// In `section`, `call` and `separator`, a newline stands where models may or may not put white space.
pub(crate) struct Syntax {
    pub name: &'static str,
    pub form: Form,
    /// Around all the calls of a turn.
    pub section: [&'static str; 2],
    /// Around each call.
    pub call: [&'static str; 2],
    pub separator: &'static str,
    /// What starts a call in the midst of text. The first is the usual one.
    pub openers: &'static [&'static str],
    /// What may follow a call and is no part of the answer.
    pub fillers: &'static [&'static str],
    /// The other markup inside a call.
    pub inner: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// `{"name": "f", "arguments": {}}`
    Object,
    /// Such objects in a JSON array.
    List,
    /// `{"name": "f", "parameters": {}}` as the whole answer.
    Bare,
    /// `f[CALL_ID]id[ARGS]{}`
    Mistral,
    /// `function`, a separator, the name, and JSON in a code fence.
    DeepSeekFenced,
    /// The name, a separator and JSON.
    DeepSeek,
    /// `functions.f:0`, a separator and JSON.
    Kimi,
    /// A message whose header has `to=functions.f`.
    Harmony,
    /// Tagged keys and values, in which strings have no quotes.
    Pairs(&'static Tags),
}

#[derive(PartialEq)]
pub(crate) struct Tags {
    pub name: [&'static str; 2],
    pub key: [&'static str; 2],
    pub value: [&'static str; 2],
    /// What stands on both sides of a value and is no part of it.
    pub padding: &'static str,
    /// What follows the last pair, unless the call's closing tag does.
    pub end: &'static str,
}

pub(crate) const MISTRAL_ID: &str = "[CALL_ID]";
pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";
pub(crate) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
pub(crate) const KIMI_ARGUMENTS: &str = "<|tool_call_argument_begin|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const MAX_NAME_BYTES: usize = 256;

const NOTHING: Syntax = Syntax {
    name: "",
    form: Form::Object,
    section: ["", ""],
    call: ["", ""],
    separator: "",
    openers: &[],
    fillers: &[],
    inner: &[],
};

pub(crate) const HERMES: Syntax = Syntax {
    name: "Hermes",
    call: ["<tool_call>\n", "\n</tool_call>"],
    separator: "\n",
    openers: &["<tool_call>"],
    fillers: &["</tool_call>"],
    ..NOTHING
};

pub(crate) const GRANITE: Syntax = Syntax {
    name: "Granite",
    form: Form::List,
    section: ["<|tool_call|>\n[", "]"],
    separator: ", ",
    openers: &["<|tool_call|>", "<tool_call>"],
    fillers: &[",", "]", "</tool_call>"],
    ..NOTHING
};

const QWEN_XML: Syntax = Syntax {
    name: "Qwen XML",
    form: Form::Pairs(&Tags {
        name: ["<function=", ">"],
        key: ["<parameter=", ">"],
        value: ["", "</parameter>"],
        padding: "\n",
        end: "</function>",
    }),
    // Qwen3-Coder often leaves the outer tag out.
    openers: &["<tool_call>", "<function="],
    inner: &["<parameter=", "</parameter>", "</function>"],
    ..HERMES
};

const DEEPSEEK: Syntax = Syntax {
    name: "DeepSeek V3.1",
    form: Form::DeepSeek,
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    call: ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"],
    separator: "",
    openers: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    fillers: &["```", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    inner: &[DEEPSEEK_SEPARATOR],
};

/// Those that can be recognized in a call that a template wrote.
pub(crate) const SYNTAXES: [&Syntax; 11] = [
    &HERMES,
    &QWEN_XML,
    &Syntax {
        name: "GLM",
        form: Form::Pairs(&Tags {
            name: ["", ""],
            key: ["<arg_key>", "</arg_key>"],
            value: ["<arg_value>", "</arg_value>"],
            padding: "",
            end: "",
        }),
        call: ["<tool_call>", "\n</tool_call>"],
        inner: &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        ..HERMES
    },
    &Syntax {
        name: "Mistral list",
        section: ["[TOOL_CALLS]\n[", "]"],
        openers: &["[TOOL_CALLS]"],
        fillers: &[",", "]"],
        ..GRANITE
    },
    &Syntax {
        name: "Mistral",
        form: Form::Mistral,
        call: ["[TOOL_CALLS]", ""],
        openers: &["[TOOL_CALLS]"],
        inner: &[MISTRAL_ID, MISTRAL_ARGUMENTS],
        ..NOTHING
    },
    &Syntax {
        name: "Nemotron list",
        section: ["<TOOLCALL>[", "]</TOOLCALL>"],
        openers: &["<TOOLCALL>"],
        fillers: &[",", "]", "</TOOLCALL>"],
        ..GRANITE
    },
    &DEEPSEEK,
    &Syntax { name: "DeepSeek V3", form: Form::DeepSeekFenced, separator: "\n", ..DEEPSEEK },
    &Syntax {
        name: "Kimi",
        form: Form::Kimi,
        section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        call: ["<|tool_call_begin|>", "<|tool_call_end|>"],
        separator: "",
        openers: &["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
        fillers: &["<|tool_call_end|>", "<|tool_calls_section_end|>"],
        inner: &[KIMI_ARGUMENTS],
    },
    &Syntax {
        name: "Harmony",
        form: Form::Harmony,
        fillers: &["<|end|>", "<|start|>", "<|call|>", "<|return|>"],
        inner: &[CHANNEL, MESSAGE, "<|constrain|>"],
        ..NOTHING
    },
    &Syntax { name: "Llama 3", form: Form::Bare, fillers: &[";", ","], ..NOTHING },
];

/// The first is also looked for where a template has none.
pub(crate) const THINK_TAGS: [[&str; 2]; 6] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<seed:think>", "</seed:think>"],
    ["<mm:think>", "</mm:think>"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
    ["<|channel>thought", "<channel|>"],
];

impl Syntax {
    pub(crate) fn allows_several_calls(&self) -> bool {
        !matches!(self.form, Form::Bare | Form::Harmony)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.write(&[("f", "{}".into())]).is_some()
    }

    /// Calls as a model writes them, from names and JSON. None for a form that its templates always write themselves.
    pub(crate) fn write(&self, calls: &[(&str, String)]) -> Option<String> {
        let write = |(name, arguments): &(&str, String)| {
            let body = match self.form {
                Form::Object | Form::List => format!(r#"{{"name": "{name}", "arguments": {arguments}}}"#),
                Form::DeepSeekFenced => format!("function{DEEPSEEK_SEPARATOR}{name}\n```json\n{arguments}\n```"),
                Form::DeepSeek => format!("{name}{DEEPSEEK_SEPARATOR}{arguments}"),
                _ => return None,
            };
            Some([self.call[0], &body, self.call[1]].concat())
        };
        let calls = calls.iter().map(write).collect::<Option<Vec<_>>>()?;
        Some([&self.section[0].replace('\n', ""), &calls.join(self.separator), self.section[1]].concat())
    }
}

/// Whether every syntax can write this as a tool's name.
pub(crate) fn is_name(text: &str) -> bool {
    let is_allowed = |character: char| character.is_alphanumeric() || "_-.:/@+".contains(character);
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_allowed)
}

/// The markup of one model.
#[derive(Clone)]
pub(crate) struct Markup {
    pub syntax: &'static Syntax,
    pub think: [&'static str; 2],
    /// Tags around the answer itself, which are left out.
    pub wrappers: &'static [&'static str],
    /// The special tokens in all of the above.
    pub specials: Vec<(String, u32)>,
}

impl Markup {
    pub(crate) fn new(syntax: &'static Syntax, source: &str, vocabulary: &Vocabulary) -> Self {
        let think = THINK_TAGS.into_iter().find(|[_, close]| source.contains(close)).unwrap_or(THINK_TAGS[0]);
        let wrappers: &[&str] = match source.contains("<response></response>") {
            true => &["<response>", "</response>"],
            false => &[],
        };
        let markers = [syntax.openers, syntax.fillers, syntax.inner, &think].concat();
        let specials = vocabulary.special_texts().filter(|text| markers.iter().any(|marker| marker.starts_with(text)));
        let specials = specials.filter_map(|text| Some((text.to_owned(), vocabulary.special_token(text)?))).collect();
        Self { syntax, think, wrappers, specials }
    }

    /// For a model of which nothing is special.
    pub(crate) fn spelled(syntax: &'static Syntax) -> Self {
        Self { syntax, think: THINK_TAGS[0], wrappers: &[], specials: Vec::new() }
    }

    pub(crate) fn is_special(&self, marker: &str) -> bool {
        self.specials.iter().any(|(text, _)| text == marker)
    }
}

/// Where in its turn a prompt leaves the model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    Start,
    Reasoning,
    /// In the midst of its text.
    Text,
}
