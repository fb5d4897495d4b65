use crate::args::RunArgs;
use crate::client::Client;
use crate::private::with_instance;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::io::{self, IsTerminal, Read, Write};

const MAX_PIPED_BYTES: u64 = 8 << 20;

pub async fn main(args: RunArgs) -> Result<()> {
    let prompt = match &args.prompt {
        None if !io::stdin().is_terminal() => Some(piped_prompt()?),
        prompt => prompt.clone(),
    };
    with_instance(&args.target, async |client, instance| match prompt {
        Some(prompt) => answer(client, &args, &instance.model, &[message("user", &prompt)]).await.map(drop),
        None => chat(client, &args, &instance.model).await,
    })
    .await
}

fn piped_prompt() -> Result<String> {
    let mut text = String::new();
    io::stdin().take(MAX_PIPED_BYTES + 1).read_to_string(&mut text).context("the piped prompt is not UTF-8 text")?;
    ensure!(text.len() as u64 <= MAX_PIPED_BYTES, "the piped prompt is larger than {} MiB", MAX_PIPED_BYTES >> 20);
    let text = text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").trim_end().to_owned();
    ensure!(!text.is_empty(), "there is no prompt; give one as an argument or through a pipe, or run in a terminal");
    Ok(text)
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Prints the answer as it arrives, and gives all of it.
async fn answer(client: &Client, args: &RunArgs, model: &str, messages: &[Value]) -> Result<String> {
    let RunArgs { max_tokens, temperature, seed, .. } = args;
    let body = json!({
        "model": model, "messages": messages, "stream": true,
        "max_tokens": max_tokens, "temperature": temperature, "seed": seed,
    });
    let (mut text, mut output) = (String::new(), io::stdout());
    let show = |piece: &str| {
        text += piece;
        output.write_all(piece.as_bytes())?;
        Ok(output.flush()?)
    };
    let finish = client.chat(&body, show).await;
    if finish.is_ok() || !text.is_empty() {
        writeln!(output)?;
    }
    if finish? == "length" && max_tokens.is_none() {
        eprintln!("The answer was cut off at the end of the context.");
    }
    Ok(text)
}

async fn chat(client: &Client, args: &RunArgs, model: &str) -> Result<()> {
    eprintln!("Type a message. /clear forgets the conversation, and Ctrl-D ends it.");
    let mut messages = Vec::new();
    loop {
        eprint!("> ");
        let Some(line) = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await? else {
            eprintln!();
            return Ok(());
        };
        match line?.trim() {
            "" => {}
            "/clear" => messages.clear(),
            text => {
                messages.push(message("user", text));
                match answer(client, args, model, &messages).await {
                    Ok(reply) => messages.push(message("assistant", &reply)),
                    // The conversation so far is worth keeping.
                    Err(error) => {
                        eprintln!("error: {error:#}");
                        messages.pop();
                    }
                }
            }
        }
    }
}
