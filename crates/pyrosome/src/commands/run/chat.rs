//! A conversation in a terminal. Standard output gets the answers alone.

use super::answer::Answer;
use super::input::{self, Change, HELP, Input, Topic};
use super::prompt::question;
use super::settings::Settings;
use crate::client::Client;
use crate::commands::note;
use crate::environment;
use crate::table::{sections, table};
use crate::terminal::Terminal;
use anyhow::Result;
use serde_json::{Value, json};

pub struct Chat<'c> {
    pub client: &'c Client,
    pub model: &'c str,
    pub settings: Settings,
    /// They go with a conversation's first message.
    pub images: Vec<Value>,
    pub turns: Vec<Value>,
}

impl Chat<'_> {
    pub async fn run(mut self) -> Result<()> {
        let mut terminal = Terminal::open(input::is_unfinished)?;
        environment::keep_interrupts();
        note("Type a message, or /help for the commands. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.");
        loop {
            let entry;
            (terminal, entry) = terminal.read().await?;
            let result = match entry.as_deref().map_or(Ok(Input::Bye), input::parse) {
                Ok(Input::Bye) => return Ok(()),
                Ok(Input::Nothing) => continue,
                Ok(Input::Message(text)) => self.take_turn(&text).await,
                Ok(Input::Set(change)) => self.apply(change, &mut terminal).map(|()| note("Set.")),
                Ok(Input::Show(topic)) => self.describe(topic).await.map(note),
                Ok(Input::Help) => {
                    note(HELP);
                    continue;
                }
                Ok(Input::Clear) => {
                    self.turns.clear();
                    note("The conversation is forgotten.");
                    continue;
                }
                Err(error) => Err(error),
            };
            // The conversation outlasts an error.
            if let Err(error) = result {
                note(format!("error: {error:#}"));
            }
        }
    }

    /// Keeps as much of a stopped answer as the user saw.
    async fn take_turn(&mut self, text: &str) -> Result<()> {
        self.turns.push(question(text, if self.turns.is_empty() { &self.images } else { &[] }));
        let mut answer = Answer::default();
        let is_kept = tokio::select! {
            biased;
            Ok(()) = tokio::signal::ctrl_c() => {
                note("");
                Ok(!answer.text.is_empty())
            }
            result = answer.stream(self.client, self.model, &self.settings, &self.turns) => result.map(|()| true),
        };
        match is_kept {
            Ok(true) => self.turns.push(json!({"role": "assistant", "content": answer.text})),
            _ => _ = self.turns.pop(),
        }
        is_kept.map(drop)
    }

    fn apply(&mut self, change: Change, terminal: &mut Terminal) -> Result<()> {
        match change {
            Change::System(text) => self.settings.system = text,
            Change::Think(think) => self.settings.think = Some(think),
            Change::Format(format) => self.settings.format = format,
            Change::Parameter { name, value } => self.settings.set_parameter(&name, &value)?,
            Change::ShowsSpeed(shows) => self.settings.shows_speed = shows,
            Change::SavesHistory(saves) => terminal.saves_history = saves,
        }
        Ok(())
    }

    async fn describe(&self, topic: Topic) -> Result<String> {
        let card: Value = self.client.post("api/show", &json!({"model": self.model})).await?;
        let text = |name: &str| card[name].as_str().filter(|text| !text.is_empty());
        Ok(match topic {
            Topic::System => {
                let system = self.settings.system.as_deref().or(text("system"));
                system.unwrap_or("No system prompt is set.").to_owned()
            }
            Topic::Template => text("template").unwrap_or("The model has no chat template.").to_owned(),
            Topic::Summary => sections([
                ("Model", self.facts(&card)),
                ("Its own sampling", text("parameters").unwrap_or_default().to_owned()),
                ("Set in this chat", self.settings.table()),
            ]),
        })
    }

    fn facts(&self, card: &Value) -> String {
        let family = card["details"]["family"].as_str().unwrap_or_default();
        let capabilities = card["capabilities"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let rows = [
            ("name", self.model.to_owned()),
            ("architecture", family.to_owned()),
            ("context", card["model_info"][format!("{family}.context_length")].to_string()),
            ("capabilities", Vec::from_iter(capabilities).join(", ")),
        ];
        table(rows.into_iter().map(|(name, value)| vec![name.to_owned(), value]))
    }
}
