mod answer;
mod chat;
mod input;
mod prompt;
mod settings;

use crate::args::Target;
use crate::private::with_instance;
use crate::units;
use answer::Answer;
use anyhow::Result;
use chat::Chat;
use clap::Args;
use settings::{Format, Settings, Think};
use std::io::{self, IsTerminal};
use std::path::PathBuf;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    target: Target,
    /// Its words are joined, and piped text follows them. With neither, a terminal opens a chat
    prompt: Vec<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Have the model reason first. --think=off stops that, and --think=low, medium or high sets the effort
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    think: Option<Think>,
    /// Make the answer a JSON object, or JSON that fits a schema, which is given as text or as a file
    #[arg(long, value_name = "json|SCHEMA")]
    format: Option<Format>,
    /// A PNG, JPEG, WebP or GIF file that goes with the prompt, or with a chat's first message; repeatable
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The longest answer [default: what the context has left]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    max_tokens: Option<usize>,
    /// 0 always picks the likeliest token [default: the model's own, or 0.7]
    #[arg(long, value_parser = units::temperature)]
    temperature: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// Decode one token at a time, without speculative decoding
    #[arg(long, conflicts_with = "draft")]
    no_speculation: bool,
}

pub async fn main(args: RunArgs) -> Result<()> {
    let images = args.image.iter().map(|path| prompt::image_part(path)).collect::<Result<Vec<_>>>()?;
    let words = (!args.prompt.is_empty()).then(|| args.prompt.join(" "));
    let text = if io::stdin().is_terminal() { words } else { Some(prompt::with_piped_text(words.as_deref())?) };
    let settings = Settings::of(&args);
    with_instance(&args.target, async |client, instance| {
        let model = &instance.model;
        match text {
            Some(text) => Answer::default().stream(client, model, &settings, &[prompt::question(&text, &images)]).await,
            None => Chat { client, model, settings, images, turns: Vec::new() }.run().await,
        }
    })
    .await
}
