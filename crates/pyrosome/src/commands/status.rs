use crate::args::StatusArgs;
use anyhow::Result;
use pyrosome_cluster::{InstanceStatus, Status, size};
use serde_json::Value;

pub async fn main(args: StatusArgs) -> Result<()> {
    let client = args.node.client()?;
    if args.json {
        return super::print(serde_json::to_string_pretty(&client.status::<Value>().await?)?);
    }
    let status: Status = client.status().await?;
    let nodes = status.nodes.iter().map(|node| {
        let memory = format!("{} of {} free", size(node.free_bytes), size(node.memory_bytes));
        let threads = if node.worker { format!("threads: {}", node.threads) } else { "no worker".to_owned() };
        vec![node.name.clone(), node.state.clone(), node.address.clone(), memory, threads, node.kernels.clone()]
    });
    let links = status.links.iter().map(|link| {
        vec![format!("{} -> {}", link.from, link.to), link.kind.to_string(), format!("{} µs", link.latency_us)]
    });
    let downloads = status.downloads.iter().map(|download| {
        let progress = format!("{} of {}", size(download.done_bytes), size(download.total_bytes));
        vec![download.node.clone(), download.model.clone(), progress]
    });
    let problems =
        status.problems.iter().map(|one| vec![format!("{} cannot join {}: {}", one.node, one.address, one.error)]);
    let instances = status.instances.iter().map(describe).collect::<Vec<_>>().join("\n");
    let sections = [
        ("Nodes", table(nodes)),
        ("Links", table(links)),
        ("Instances", if instances.is_empty() { "none".to_owned() } else { instances }),
        ("Downloads", table(downloads)),
        ("Problems", table(problems)),
    ];
    let shown = sections.into_iter().filter(|(_, body)| !body.is_empty());
    super::print(shown.map(|(title, body)| format!("{title}\n{}", indent(&body))).collect::<Vec<_>>().join("\n\n"))
}

pub fn describe(instance: &InstanceStatus) -> String {
    let InstanceStatus { model, split, context, kv_type, .. } = instance;
    let state = format!("{:?}", instance.state).to_lowercase();
    let aliases: String = instance.aliases.iter().map(|alias| format!(", also {alias}")).collect();
    let split = if instance.ranks.len() == 1 { "one node".to_owned() } else { format!("{split} split") };
    let ranks = instance.ranks.iter().enumerate().map(|(index, rank)| {
        let transports: Vec<_> = rank.transports.iter().map(ToString::to_string).collect();
        let pid = rank.pid.map_or_else(String::new, |pid| format!("pid {pid}"));
        vec![
            format!("rank {index}"),
            rank.node.clone(),
            size(rank.bytes),
            pid,
            transports.join("+"),
            rank.fallbacks.join("; "),
        ]
    });
    let details = instance.error.clone().unwrap_or_else(|| table(ranks));
    format!("{model}{aliases}: {state}, {split}, context {context}, {kv_type} cache\n{}", indent(&details))
}

fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

fn table(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
