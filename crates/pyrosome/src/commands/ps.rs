//! `ps`: the loaded models, a line each.

use crate::args::StatusArgs;
use crate::table::table;
use anyhow::Result;
use pyrosome_cluster::{Catalog, InstanceStatus, RankStatus, Status, size};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::time::timeout;

/// It only adds the short names, which are not worth a wait for a slow disk.
const CATALOG_DEADLINE: Duration = Duration::from_secs(2);

pub async fn main(args: StatusArgs) -> Result<()> {
    let client = args.node.client()?;
    let instances = client.status::<Status>().await?.instances;
    if args.json {
        return super::print(serde_json::to_string_pretty(&instances)?);
    }
    let catalog = timeout(CATALOG_DEADLINE, client.catalog()).await.ok().and_then(Result::ok).unwrap_or_default();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let header = ["NAME", "STATE", "SIZE", "CONTEXT", "RUNS ON", "UNTIL"].map(str::to_owned).to_vec();
    super::print(table([header].into_iter().chain(instances.iter().map(|instance| row(instance, &catalog, now)))))
}

fn row(instance: &InstanceStatus, catalog: &Catalog, now: f64) -> Vec<String> {
    let InstanceStatus { model, names, aliases, ranks, .. } = instance;
    let files = catalog.models.iter().filter(|files| files.name.eq_ignore_ascii_case(model));
    let others = names.iter().chain(aliases).chain(files.flat_map(|files| &files.short_names));
    let others = Vec::from_iter(others.filter(|name| *name != model).map(String::as_str));
    let if_planned = |text: String| if ranks.is_empty() { "-".to_owned() } else { text };
    let place = |rank: &RankStatus| format!("{} {}", rank.node, rank.device);
    vec![
        if others.is_empty() { model.clone() } else { format!("{model} ({})", others.join(", ")) },
        format!("{:?}", instance.state).to_lowercase(),
        if_planned(size(ranks.iter().map(|rank| rank.reserved_bytes).sum())),
        if_planned(instance.context.to_string()),
        if_planned(Vec::from_iter(ranks.iter().map(place)).join(", ")),
        match (instance.keep_alive_s, instance.expires_at) {
            _ if instance.pinned => "pinned".to_owned(),
            (None, _) => "memory is needed".to_owned(),
            (Some(seconds), None) => format!("{} after its last answer", time(seconds)),
            // The clocks of two machines may differ.
            (Some(seconds), Some(end)) => format!("in {}", time((end - now).min(seconds).max(0.0))),
        },
    ]
}

fn time(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "h"), (60.0, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "s"));
    format!("{:.0} {unit}", seconds / length)
}
