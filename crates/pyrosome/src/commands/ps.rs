//! `ps`: the loaded models, a line each.

use crate::args::StatusArgs;
use crate::table::table;
use anyhow::Result;
use pyrosome_cluster::{InstanceStatus, RankStatus, Status, size};
use std::time::{SystemTime, UNIX_EPOCH};

pub async fn main(args: StatusArgs) -> Result<()> {
    let instances = args.node.client()?.status::<Status>().await?.instances;
    if args.json {
        return super::print(serde_json::to_string_pretty(&instances)?);
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let header = ["NAME", "STATE", "SIZE", "CONTEXT", "RUNS ON", "UNTIL"].map(str::to_owned).to_vec();
    super::print(table([header].into_iter().chain(instances.iter().map(|instance| row(instance, now)))))
}

fn row(instance: &InstanceStatus, now: f64) -> Vec<String> {
    let InstanceStatus { model, names, aliases, ranks, .. } = instance;
    let others = Vec::from_iter(names.iter().chain(aliases).filter(|name| *name != model).map(String::as_str));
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
