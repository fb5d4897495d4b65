//! Lines that a user types, with editing and a history that outlasts the chat.

use crate::commands::note;
use crate::environment;
use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use std::path::PathBuf;

const HISTORY_LINES: usize = 1000;

pub struct Terminal {
    editor: DefaultEditor,
    /// `None` once it has proved unwritable.
    history: Option<PathBuf>,
}

impl Terminal {
    pub fn open() -> Result<Self> {
        // Standard output holds the answers alone, and may go to a file.
        let config = Config::builder().max_history_size(HISTORY_LINES)?.behavior(Behavior::PreferTerm).build();
        let (mut editor, home) = (DefaultEditor::with_config(config)?, environment::home()?);
        let history = home.join("history");
        // A missing or damaged history starts afresh, and `remember` tells if it cannot be written.
        let _ = std::fs::create_dir_all(home);
        let _ = editor.load_history(&history);
        Ok(Self { editor, history: Some(history) })
    }

    /// The next line, or `None` at Ctrl-D. Ctrl-C gives an empty one. It reads on another thread, so that signals are
    /// still heard.
    pub async fn read(mut self) -> Result<(Self, Option<String>)> {
        let read = move || {
            let line = match self.editor.readline("> ") {
                Ok(line) => Some(line),
                Err(ReadlineError::Interrupted) => Some(String::new()),
                Err(ReadlineError::Eof) => None,
                Err(error) => return Err(error.into()),
            };
            line.iter().filter(|line| !line.trim().is_empty()).for_each(|line| self.remember(line));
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
