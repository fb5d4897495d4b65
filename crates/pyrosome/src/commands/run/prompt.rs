//! The user's message, from arguments, a pipe and image files.

use crate::commands::note;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use pyrosome_images::{Error, MAX_FILE_BYTES};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

const MAX_PIPED_BYTES: u64 = 8 << 20;
const PIPE_PATIENCE: Duration = Duration::from_secs(5);

pub fn with_piped_text(prompt: Option<&str>) -> Result<String> {
    let piped = piped_text()?;
    let parts: Vec<&str> = prompt.into_iter().chain([piped.as_str()]).filter(|part| !part.is_empty()).collect();
    ensure!(!parts.is_empty(), "there is no prompt; give one as an argument or through a pipe, or run in a terminal");
    Ok(parts.join("\n\n"))
}

fn piped_text() -> Result<String> {
    // A pipe that a script left open looks the same as one whose writer is slow.
    let (reading, done) = mpsc::sync_channel::<()>(0);
    thread::Builder::new().spawn(move || {
        if done.recv_timeout(PIPE_PATIENCE) == Err(RecvTimeoutError::Timeout) {
            note("Waiting for the end of the piped text. If there is none, add </dev/null to the command.");
        }
    })?;
    let mut bytes = Vec::new();
    io::stdin().take(MAX_PIPED_BYTES + 1).read_to_end(&mut bytes).context("the piped prompt cannot be read")?;
    drop(reading);
    ensure!(bytes.len() as u64 <= MAX_PIPED_BYTES, "the piped prompt is larger than {} MiB", MAX_PIPED_BYTES >> 20);
    let text = String::from_utf8(bytes).context("the piped prompt is not UTF-8 text")?;
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").trim_end().to_owned())
}

/// The node tells the kind of file by its content.
pub fn image_part(path: &Path) -> Result<Value> {
    let (mut bytes, name) = (Vec::new(), path.display());
    let read = |file: File| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
    let file = File::open(pyrosome_store::expand_home(path.to_owned()));
    file.and_then(read).with_context(|| format!("the image {name} cannot be read"))?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "the image {name} {}", Error::FileTooLarge);
    let url = format!("data:image/*;base64,{}", BASE64_STANDARD.encode(bytes));
    Ok(json!({"type": "image_url", "image_url": {"url": url}, "filename": name.to_string()}))
}

pub fn question(text: &str, images: &[Value]) -> Value {
    let parts = images.iter().cloned().chain([json!({"type": "text", "text": text})]);
    json!({"role": "user", "content": Value::from_iter(parts)})
}
