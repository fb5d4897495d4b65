//! `list`: the models that the cluster has, whether each fits, and how fast it would run.

use super::files::{Source, place_of};
use crate::table::{sections, table};
use anyhow::Result;
use clap::Args;
use pyrosome_cluster::{Fit, ListedModel, ModelList, size};
use pyrosome_store::Location;

#[derive(Args)]
pub struct ListArgs {
    #[command(flatten)]
    source: Source,
}

pub async fn main(ListArgs { source }: ListArgs) -> Result<()> {
    source
        .with_client(async |client| {
            let list: ModelList = client.get("v1/cluster/models", &[]).await?;
            source.print(&list, describe(&list))?;
            if list.models.is_empty() && list.named_models.is_empty() {
                super::note(
                    "There are no models yet. `pyrosome search` lists some, and `pyrosome run NAME` downloads one.",
                );
            }
            Ok(())
        })
        .await
}

/// The columns FITS, TOKENS/S and CONTEXT.
pub(super) fn fit_cells(fit: &Fit) -> [String; 3] {
    let only = |word: &str| [word, "-", "-"].map(str::to_owned);
    match fit {
        Fit::Runs { tokens_per_s, context, nodes, .. } => {
            let fits = if nodes.len() > 1 { format!("on {} nodes", nodes.len()) } else { "yes".to_owned() };
            [fits, tokens_per_s.map_or("-".to_owned(), speed), context.to_string()]
        }
        Fit::DoesNotFit { .. } => only("no"),
        Fit::Unusable { .. } => only("cannot run"),
        Fit::Unknown { .. } => only("?"),
    }
}

pub(super) fn speed(tokens_per_s: f64) -> String {
    format!("{tokens_per_s:.*}", usize::from(tokens_per_s < 10.0))
}

/// A line for each model whose cell in FITS does not say enough.
pub(super) fn reasons<'m>(models: impl Iterator<Item = (&'m String, &'m Fit)>) -> String {
    let line = |(name, fit): (&String, &Fit)| match fit {
        Fit::Unusable { reason } | Fit::Unknown { reason } => Some(format!("{name}: {reason}")),
        Fit::Runs { .. } | Fit::DoesNotFit { .. } => None,
    };
    models.filter_map(line).collect::<Vec<_>>().join("\n")
}

fn row(ListedModel { files, fit, .. }: &ListedModel) -> Vec<String> {
    let is_ollamas = files.copies.iter().any(|copy| copy.location == Location::Ollama);
    let mut name = files.name.clone() + if is_ollamas && !files.name.contains(':') { ":latest" } else { "" };
    if !files.short_names.is_empty() {
        name = format!("{} ({name})", files.short_names.join(", "));
    }
    let places = files.copies.iter().map(place_of).collect::<Vec<_>>().join(", ");
    [[name, size(files.held_bytes.unwrap_or(files.bytes))].as_slice(), &fit_cells(fit), &[places]].concat()
}

fn describe(list: &ModelList) -> String {
    let header = ["NAME", "SIZE", "FITS", "TOKENS/S", "CONTEXT", "WHERE"].map(str::to_owned).to_vec();
    let notes = sections([
        ("Named models", table(list.named_models.iter().map(|named| vec![named.name.clone(), named.model.clone()]))),
        ("Notes", reasons(list.models.iter().map(|model| (&model.files.name, &model.fit)))),
        ("Not answering", list.absent.join(", ")),
        ("Not listed", list.unreadable.join("\n")),
    ]);
    format!("{}\n\n{notes}", table([header].into_iter().chain(list.models.iter().map(row)))).trim_end().to_owned()
}
