//! `show`: what a model is, where it lies and how it would run, also before it is downloaded.

use super::files::{Source, place_of};
use super::list::speed;
use crate::table::{sections, table};
use anyhow::{Context, Result, ensure};
use clap::Args;
use pyrosome_cluster::{Fit, ModelDetails, size};
use pyrosome_store::{Location, ModelName};
use serde_json::{Value, json};

#[derive(Args)]
pub struct ShowArgs {
    /// A short name such as qwen3:8b, org/repo, a hub's address, a name that `list` shows, or a path
    model: String,
    /// Print only its chat template
    #[arg(long, conflicts_with = "json")]
    template: bool,
    #[command(flatten)]
    source: Source,
}

pub async fn main(ShowArgs { model, template, source }: ShowArgs) -> Result<()> {
    let name = ModelName::from_command_line(&model)?;
    source
        .with_client(async |client| {
            let details = client.show(&name.to_string()).await?;
            // What takes its tokenizer. Only this command line may name a path, so that has none.
            let has_tokenizer = details.is_downloaded && !matches!(name, ModelName::Path { .. });
            let body = json!({"model": name.to_string()});
            let card: Value = if has_tokenizer { client.post("api/show", &body).await? } else { Value::Null };
            if template {
                ensure!(
                    has_tokenizer,
                    "only a model that `pyrosome list` shows has its template at hand; pull it first"
                );
                let text = card["template"].as_str().filter(|text| !text.is_empty());
                return super::print(text.with_context(|| format!("{} has no chat template", details.model))?);
            }
            let mut all = serde_json::to_value(&details)?;
            for (ours, theirs) in [("capabilities", "capabilities"), ("defaults", "parameters"), ("system", "system")] {
                all[ours] = card[theirs].clone();
            }
            source.print(&all, describe(&details, &card))
        })
        .await
}

fn count(parameters: u64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")].into_iter().find(|(unit, _)| parameters as f64 >= *unit);
    units.map_or(parameters.to_string(), |(unit, letter)| format!("{:.1}{letter}", parameters as f64 / unit))
}

fn pairs<const N: usize>(rows: [(&str, String); N]) -> String {
    table(rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| vec![name.to_owned(), value]))
}

fn describe(details: &ModelDetails, card: &Value) -> String {
    let kinds =
        [Some(if details.only_embeds { "embedding" } else { "completion" }), details.sees_images.then_some("vision")];
    let known = card["capabilities"].as_array().map(|all| Vec::from_iter(all.iter().filter_map(Value::as_str)));
    let model = pairs([
        ("name", details.model.clone()),
        ("architecture", details.architecture.clone()),
        ("parameters", details.parameters.map(count).unwrap_or_default()),
        ("quantization", details.types.join(", ")),
        ("context length", details.context.to_string()),
        ("embedding length", details.embedding_length.to_string()),
        ("layers", details.layers.to_string()),
        ("capabilities", known.unwrap_or_else(|| kinds.into_iter().flatten().collect()).join(", ")),
    ]);
    let places = details.copies.iter().map(place_of).chain((!details.is_downloaded).then(|| "the hub".to_owned()));
    let files = pairs([("size", size(details.bytes)), ("where", places.collect::<Vec<_>>().join(", "))]);
    let running = match &details.fit {
        Fit::Runs { tokens_per_s, context, nodes, engine } => pairs([
            ("runs on", nodes.join(", ")),
            ("engine", engine.to_string()),
            ("context", context.to_string()),
            ("speed", tokens_per_s.map(|rate| format!("about {} tokens/s", speed(rate))).unwrap_or_default()),
        ]),
        Fit::DoesNotFit { reason } => format!("It does not fit: {reason}"),
        Fit::Unusable { reason } | Fit::Unknown { reason } => reason.clone(),
    };
    let variants = details.variants.iter().map(|variant| vec![variant.name.to_string(), size(variant.bytes)]);
    let is_ollamas = details.copies.iter().any(|copy| copy.location == Location::Ollama);
    let modelfile =
        "Only its weights are taken from Ollama: not the template, system prompt or parameters of its Modelfile";
    let notes = details.notes.iter().map(String::as_str).chain(is_ollamas.then_some(modelfile));
    let text = |field: &str| card[field].as_str().unwrap_or_default().to_owned();
    sections([
        ("Model", model),
        ("Files", files),
        ("On this cluster", running),
        ("Defaults", text("parameters")),
        ("System prompt", text("system")),
        ("Variants on the hub", table(variants)),
        ("Notes", notes.collect::<Vec<_>>().join("\n")),
    ])
}
