//! Entries that a user types, with editing and a history that outlasts the chat.

use crate::commands::note;
use crate::environment;
use anyhow::Result;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::DefaultHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Behavior, Config, Editor, Helper};
use std::path::PathBuf;

const HISTORY_LINES: usize = 1000;

/// Enter starts another line of an entry for which this is true.
struct Continuation(fn(&str) -> bool);

impl Validator for Continuation {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if (self.0)(context.input()) { ValidationResult::Incomplete } else { ValidationResult::Valid(None) })
    }
}

impl Completer for Continuation {
    type Candidate = String;
}

impl Hinter for Continuation {
    type Hint = String;
}

impl Highlighter for Continuation {}

impl Helper for Continuation {}

pub struct Terminal {
    editor: Editor<Continuation, DefaultHistory>,
    pub saves_history: bool,
    /// `None` once it has proved unwritable.
    history: Option<PathBuf>,
}

impl Terminal {
    pub fn open(is_unfinished: fn(&str) -> bool) -> Result<Self> {
        // Standard output holds the answers alone, and may go to a file.
        let config = Config::builder().max_history_size(HISTORY_LINES)?.behavior(Behavior::PreferTerm).build();
        let (mut editor, home) = (Editor::with_config(config)?, environment::home()?);
        editor.set_helper(Some(Continuation(is_unfinished)));
        let history = home.join("history");
        // A missing or damaged history starts afresh, and `remember` tells if it cannot be written.
        let _ = std::fs::create_dir_all(home);
        let _ = editor.load_history(&history);
        Ok(Self { editor, saves_history: true, history: Some(history) })
    }

    /// The next entry, or `None` at Ctrl-D. Ctrl-C gives an empty one. It reads on another thread, so that signals are
    /// still heard.
    pub async fn read(mut self) -> Result<(Self, Option<String>)> {
        let read = move || {
            let line = match self.editor.readline("> ") {
                Ok(line) => Some(line),
                Err(ReadlineError::Interrupted) => Some(String::new()),
                Err(ReadlineError::Eof) => None,
                Err(error) => return Err(error.into()),
            };
            if let Some(line) = line.as_ref().filter(|line| self.saves_history && !line.trim().is_empty()) {
                self.remember(line);
            }
            Ok((self, line))
        };
        tokio::task::spawn_blocking(read).await?
    }

    fn remember(&mut self, line: &str) {
        let _ = self.editor.add_history_entry(line);
        if let Some(path) = &self.history
            && let Err(error) = self.editor.append_history(path)
        {
            note(format!("warning: the history cannot be saved in {}: {error}", path.display()));
            self.history = None;
        }
    }
}
