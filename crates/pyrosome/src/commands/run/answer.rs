//! An answer, printed as it arrives. Its text goes to standard output, and its reasoning to standard error.

use super::settings::Settings;
use crate::client::Client;
use crate::commands::note;
use anyhow::Result;
use serde_json::{Value, json};
use std::io::{self, IsTerminal, Write};

/// What has been printed so far.
#[derive(Default)]
pub struct Answer {
    pub text: String,
    /// While the model reasons: whether the reasoning so far ends a line.
    reasoning_ends_line: Option<bool>,
}

/// Whether the answer is as long as a named model's `max-tokens` allows.
async fn is_at_own_limit(client: &Client, model: &str, timings: &Value) -> bool {
    let card: Value = client.post("api/show", &json!({"model": model})).await.unwrap_or_default();
    let limit = format!("num_predict {}", timings["predicted_n"]);
    card["parameters"].as_str().unwrap_or_default().lines().any(|line| line == limit)
}

impl Answer {
    pub async fn stream(&mut self, client: &Client, model: &str, settings: &Settings, turns: &[Value]) -> Result<()> {
        let last = client.chat(&settings.request(model, turns), |delta| self.add(delta)).await;
        self.end_reasoning();
        if last.is_ok() || !self.text.is_empty() {
            writeln!(io::stdout())?;
        }
        let last = last?;
        if last["choices"][0]["finish_reason"] == "length" {
            if !settings.limits_tokens() && !is_at_own_limit(client, model, &last["timings"]).await {
                note("The answer was cut off at the end of the context.");
            } else if self.text.is_empty() {
                note("The limit on tokens came before the answer began. Raise it, or turn reasoning off.");
            }
        }
        if settings.shows_speed && io::stderr().is_terminal() {
            aside(&speed_line(&last["timings"]));
        }
        Ok(())
    }

    fn add(&mut self, delta: &Value) -> Result<()> {
        let part = |name: &str| delta[name].as_str().filter(|text| !text.is_empty());
        if let Some(reasoning) = part("reasoning_content") {
            if self.reasoning_ends_line.replace(reasoning.ends_with('\n')).is_none() {
                aside("Thinking...\n");
            }
            aside(reasoning);
        }
        if let Some(text) = part("content") {
            self.end_reasoning();
            self.text += text;
            io::stdout().write_all(text.as_bytes())?;
        }
        Ok(io::stdout().flush()?)
    }

    fn end_reasoning(&mut self) {
        if let Some(ends_line) = self.reasoning_ends_line.take() {
            aside(&format!("{}...done thinking.\n\n", if ends_line { "" } else { "\n" }));
        }
    }
}

fn aside(text: &str) {
    let is_dim = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let _ = if is_dim { write!(io::stderr(), "\x1b[2m{text}\x1b[0m") } else { write!(io::stderr(), "{text}") };
}

fn speed_line(timings: &Value) -> String {
    let figure = |name: &str| timings[name].as_f64().unwrap_or_default();
    let rate = |name: &str| timings[name].as_f64().map(|rate| format!(" at {rate:.1}/s")).unwrap_or_default();
    format!(
        "{} tokens{}, the first after {:.2} s; {} prompt tokens{} and {} from the cache\n",
        figure("predicted_n"),
        rate("predicted_per_second"),
        figure("first_token_ms") / 1e3,
        figure("prompt_n"),
        rate("prompt_per_second"),
        figure("cache_n"),
    )
}
