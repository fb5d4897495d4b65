//! What an entry typed at the chat means. The commands have Ollama's names.

use super::settings::{Format, Think};
use anyhow::{Result, anyhow, bail};

const QUOTES: &str = r#"""""#;

pub const HELP: &str = r#"/set system TEXT          Set the system prompt. /set nosystem removes it
/set think [LEVEL]        Reason first, with low, medium or high effort. /set nothink stops that
/set format json|SCHEMA   Answer in JSON. A schema is text or a file. /set noformat undoes it
/set NAME VALUE|default   temperature, top_k, top_p, min_p, seed, max_tokens, stop,
                          repetition_penalty, presence_penalty, frequency_penalty, repeat_last_n
/set quiet|verbose        Hide or show the speed after each answer
/set nohistory|history    Stop or resume saving what you type
/show                     The model, and what you have set
/show system|template     The system prompt, or the model's chat template
/clear                    Forget the conversation, and keep the settings
/bye                      Leave, as Ctrl-D does

Put """ before and after a text of several lines. Ctrl-C stops an answer."#;

#[derive(Debug, PartialEq)]
pub enum Input {
    Nothing,
    Message(String),
    Set(Change),
    Show(Topic),
    Help,
    Clear,
    Bye,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    System(Option<String>),
    Think(Think),
    Format(Option<Format>),
    Parameter { name: String, value: String },
    ShowsSpeed(bool),
    SavesHistory(bool),
}

#[derive(Debug, PartialEq)]
pub enum Topic {
    Summary,
    System,
    Template,
}

/// The first word in lower case, and the rest.
fn split_word(text: &str) -> (String, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word.to_lowercase(), rest.trim())
}

/// The name of a command and its argument. A path such as `/etc/hosts` starts a message.
fn command(entry: &str) -> Option<(String, &str)> {
    let (name, argument) = split_word(entry.strip_prefix('/')?);
    name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '?').then_some((name, argument))
}

/// Without `"""` around it, or the line breaks next to those. The first line keeps its indentation.
fn unquoted(text: &str) -> &str {
    let inner = text.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inner.map_or(text, |inner| inner.trim_start_matches('\n').trim_end())
}

/// Whether `"""` has opened a message or a setting's value, and has not closed it yet.
pub fn is_unfinished(entry: &str) -> bool {
    let entry = entry.trim();
    let text = command(entry).filter(|(name, _)| name == "set").map_or(entry, |(_, argument)| split_word(argument).1);
    text.strip_prefix(QUOTES).is_some_and(|rest| !rest.contains(QUOTES))
}

pub fn parse(entry: &str) -> Result<Input> {
    let entry = entry.replace("\r\n", "\n");
    let Some((name, argument)) = command(entry.trim()) else {
        let text = unquoted(entry.trim());
        return Ok(if text.is_empty() { Input::Nothing } else { Input::Message(text.to_owned()) });
    };
    Ok(match name.as_str() {
        "" | "?" | "help" => Input::Help,
        "set" if argument.is_empty() => Input::Help,
        "set" => Input::Set(change(argument)?),
        "show" => Input::Show(match argument.to_lowercase().as_str() {
            "" | "info" | "parameters" => Topic::Summary,
            "system" => Topic::System,
            "template" => Topic::Template,
            _ => bail!("type /show, /show system or /show template"),
        }),
        "clear" => Input::Clear,
        "bye" | "exit" | "quit" => Input::Bye,
        _ => bail!("there is no command /{name}; type /help, or put {QUOTES} around a message that starts with /"),
    })
}

fn change(argument: &str) -> Result<Change> {
    let (name, value) = split_word(argument);
    let value = unquoted(value);
    Ok(match name.as_str() {
        "system" if value.is_empty() => bail!("give the text after /set system, or type /set nosystem"),
        "system" => Change::System(Some(value.to_owned())),
        "nosystem" => Change::System(None),
        "think" => Change::Think(value.parse().map_err(|error: &str| anyhow!(error))?),
        "nothink" => Change::Think(Think::Off),
        "format" => Change::Format(Some(value.parse().map_err(|error: String| anyhow!(error))?)),
        "noformat" => Change::Format(None),
        "verbose" | "quiet" => Change::ShowsSpeed(name == "verbose"),
        "history" | "nohistory" => Change::SavesHistory(name == "history"),
        "parameter" => {
            let (name, value) = split_word(value);
            Change::Parameter { name, value: value.to_owned() }
        }
        _ => Change::Parameter { name, value: value.to_owned() },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_messages_or_commands() {
        let message = |text: &str| Input::Message(text.to_owned());
        let parameter = || Input::Set(Change::Parameter { name: "top_k".into(), value: "5".into() });
        for (entry, expected) in [
            ("  ", Input::Nothing),
            ("/etc/hosts is what?", message("/etc/hosts is what?")),
            ("// a comment", message("// a comment")),
            (r#""""/bye""""#, message("/bye")),
            ("\"\"\"\r\n  one\r\n\r\ntwo\r\n\"\"\" ", message("  one\n\ntwo")),
            (r#""""Doc.""" is a docstring"#, message(r#""""Doc.""" is a docstring"#)),
            (" /BYE ", Input::Bye),
            ("/?", Input::Help),
            ("/set system \"\"\"Be\nbrief.\"\"\"", Input::Set(Change::System(Some("Be\nbrief.".into())))),
            ("/set  Think  HIGH", Input::Set(Change::Think(Think::Effort("high")))),
            ("/set think", Input::Set(Change::Think(Think::On))),
            ("/set format JSON", Input::Set(Change::Format(Some(Format::Json)))),
            ("/set parameter top_k 5", parameter()),
            ("/set top_k\t5", parameter()),
        ] {
            assert_eq!(parse(entry).unwrap(), expected, "{entry}");
            assert!(!is_unfinished(entry), "{entry}");
        }
        for entry in ["/hlep", "/set think hard", "/set system", "/set format {", "/set format", "/show me"] {
            assert!(parse(entry).is_err(), "{entry}");
        }
        assert!([QUOTES, "\"\"\"one\n/bye", "/set system \"\"\"\nBe"].into_iter().all(is_unfinished));
        assert!(!is_unfinished(r#"What does """ mean?"#));
    }
}
