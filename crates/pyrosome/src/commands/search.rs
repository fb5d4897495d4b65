//! `search`: short names and hub models, whether each fits, and how fast it would run.

use super::files::Source;
use super::list::{fit_cells, reasons};
use crate::table::{sections, table};
use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use pyrosome_api::{DEFAULT_SEARCH_RESULTS, MAX_SEARCH_RESULTS};
use pyrosome_cluster::{SearchResult, SearchResults, size};
use pyrosome_store::{short_names, suggestion};
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Args)]
pub struct SearchArgs {
    /// Such as qwen3 coder. With none, every short name is listed
    words: Vec<String>,
    /// The most short names to show, and the most models from the hub
    #[arg(long, value_name = "N", default_value_t = DEFAULT_SEARCH_RESULTS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SEARCH_RESULTS as u64))]
    limit: usize,
    #[command(flatten)]
    source: Source,
}

pub async fn main(SearchArgs { words, limit, source }: SearchArgs) -> Result<()> {
    let words = words.join(" ");
    if words.trim().is_empty() {
        let all = short_names().map(|(name, repo)| json!({"name": name, "repository": repo}));
        source.print(&json!({"short_names": Value::from_iter(all)}), all_short_names())?;
        super::note("The first size is the default. `pyrosome search NAME` says which sizes fit.");
        return Ok(());
    }
    source
        .with_client(async |client| {
            let query = [("query", words.as_str()), ("limit", &limit.to_string())];
            let found: SearchResults = client.get("v1/cluster/search", &query).await?;
            let notes = found.notes.iter().map(|note| format!(" ({note})")).collect::<String>();
            ensure!(
                source.json || !found.results.is_empty(),
                "no model has {words:?}{notes}{}",
                suggestion(&words, &[])
            );
            source.print(&found, describe(&found))
        })
        .await
}

fn all_short_names() -> String {
    let mut sizes = BTreeMap::<_, Vec<_>>::new();
    for (name, _) in short_names() {
        let (family, size) = name.split_once(':').unwrap_or((name, ""));
        sizes.entry(family).or_default().push(size);
    }
    let rows = sizes.into_iter().map(|(family, sizes)| vec![family.to_owned(), sizes.join(" ")]);
    table([vec!["NAME".to_owned(), "SIZES".to_owned()]].into_iter().chain(rows))
}

fn row(SearchResult { name, model, bytes, is_downloaded, fit, .. }: &SearchResult) -> Vec<String> {
    let note = [(model != name).then_some(model.as_str()), is_downloaded.then_some("(downloaded)")];
    let note = note.into_iter().flatten().collect::<Vec<_>>().join(" ");
    [[name.clone(), bytes.map_or("-".to_owned(), size)].as_slice(), &fit_cells(fit), &[note]].concat()
}

fn describe(found: &SearchResults) -> String {
    let header = ["NAME", "SIZE", "FITS", "TOKENS/S", "CONTEXT", "MODEL"].map(str::to_owned).to_vec();
    let reasons = reasons(found.results.iter().map(|result| (&result.name, &result.fit)));
    let notes = found.notes.iter().map(String::as_str).chain(reasons.lines()).collect::<Vec<_>>().join("\n");
    let rows = table([header].into_iter().chain(found.results.iter().map(row)));
    format!("{rows}\n\n{}", sections([("Notes", notes)])).trim_end().to_owned()
}
