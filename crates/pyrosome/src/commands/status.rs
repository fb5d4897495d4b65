use crate::args::StatusArgs;
use crate::table::{indent, sections, table};
use anyhow::Result;
use pyrosome_cluster::{GpuStatus, InstanceState, InstanceStatus, LinkStatus, PrefillStatus, Status, size};
use pyrosome_comm::Transport;
use serde_json::Value;

pub async fn main(args: StatusArgs) -> Result<()> {
    let client = args.node.client()?;
    if args.json {
        return super::print(serde_json::to_string_pretty(&client.status::<Value>().await?)?);
    }
    let status: Status = client.status().await?;
    let nodes = status.nodes.iter().map(|node| {
        let memory = format!("{} of {} free", size(node.free_bytes), size(node.memory_bytes));
        let threads = match node.cpu_unused {
            _ if !node.worker => "no worker".to_owned(),
            Some(_) => "CPU not used".to_owned(),
            None => format!("threads: {}", node.threads),
        };
        let speed = speed(node.bytes_per_s, node.flops);
        vec![node.name.clone(), node.state.clone(), node.address.clone(), memory, threads, speed, node.kernels.clone()]
    });
    let downloads = status.downloads.iter().map(|one| vec![one.node.clone(), one.model.clone(), one.to_string()]);
    let sole_copies = status.sole_copies.iter().map(|sole| vec![sole.to_string()]);
    let problems = status.problems.iter().map(|problem| vec![problem.to_string()]);
    let instances = status.instances.iter().map(describe).collect::<Vec<_>>().join("\n");
    super::print(sections([
        ("Nodes", table(nodes)),
        ("GPUs", table(status.nodes.iter().flat_map(|node| node.gpus.iter().map(|gpu| gpu_row(&node.name, gpu))))),
        ("Links", table(status.links.iter().map(link_row))),
        ("Without RDMA", table(no_rdma_rows(&status.links).into_iter())),
        ("Instances", if instances.is_empty() { "none".to_owned() } else { instances }),
        ("Named models", table(status.named_models.iter().map(|named| vec![named.name.clone(), named.model.clone()]))),
        ("Downloads", table(downloads)),
        ("Warnings", table(sole_copies)),
        ("Problems", table(problems)),
    ]))
}

fn rate(bytes_per_s: f64) -> String {
    if bytes_per_s < 1e9 { format!("{:.1} MB/s", bytes_per_s / 1e6) } else { format!("{:.1} GB/s", bytes_per_s / 1e9) }
}

fn speed(bytes_per_s: Option<f64>, flops: Option<f64>) -> String {
    let describe = |(bytes, flops): (f64, f64)| format!("{}, {:.0} GFLOP/s", rate(bytes), flops / 1e9);
    bytes_per_s.zip(flops).map(describe).unwrap_or_default()
}

fn gpu_row(node: &str, gpu: &GpuStatus) -> Vec<String> {
    let offer = || format!("{} of {} free", size(gpu.free_bytes), size(gpu.offered_bytes));
    vec![
        node.to_owned(),
        gpu.name.clone(),
        gpu.description.clone(),
        gpu.memory_bytes.map_or_else(|| "memory not known".to_owned(), size),
        if gpu.unused.is_some() { "not used".to_owned() } else { offer() },
        speed(gpu.bytes_per_s, gpu.flops),
    ]
}

/// The pairs that have fallen back to TCP, each once.
fn no_rdma_rows(links: &[LinkStatus]) -> Vec<Vec<String>> {
    let preferred = links.iter().filter(|link| link.preferred && link.from <= link.to && link.kind == Transport::Tcp);
    preferred.filter_map(|link| Some(vec![format!("{} and {}", link.from, link.to), link.no_rdma.clone()?])).collect()
}

fn link_row(link: &LinkStatus) -> Vec<String> {
    let role = match (link.one_way, link.preferred) {
        (true, _) => "one-way",
        (false, true) => "",
        (false, false) => "spare",
    };
    vec![
        format!("{} -> {}", link.from, link.to),
        link.kind.to_string(),
        link.interface.clone().unwrap_or_default(),
        link.address.clone(),
        format!("{:.1} µs", link.latency_us),
        link.bytes_per_s.map(rate).unwrap_or_default(),
        role.to_owned(),
    ]
}

pub fn describe(instance: &InstanceStatus) -> String {
    let InstanceStatus { model, shape, context, kv_type, .. } = instance;
    let state = format!("{:?}", instance.state).to_lowercase();
    let aliases: String =
        instance.names.iter().chain(&instance.aliases).map(|alias| format!(", also {alias}")).collect();
    let marks = [(instance.degraded, ", degraded"), (instance.pinned, ", pinned")];
    let marks: String = marks.into_iter().filter_map(|(is_set, mark)| is_set.then_some(mark)).collect();
    let prefilling =
        instance.prefill.iter().flat_map(|prefill| &prefill.ranks).enumerate().map(|rank| ("prefill rank", rank));
    let ranks =
        instance.ranks.iter().enumerate().map(|rank| ("rank", rank)).chain(prefilling).map(|(kind, (index, rank))| {
            let transports: Vec<_> = rank.transports.iter().map(ToString::to_string).collect();
            let pid = rank.pid.map_or_else(String::new, |pid| format!("pid {pid}"));
            vec![
                format!("{kind} {index}"),
                match rank.ram_expert_layers {
                    _ if rank.gpu_bytes == 0 => rank.node.clone(),
                    0 => format!("{} {}", rank.node, rank.device),
                    layers => format!("{} {}, experts of {layers} layers in RAM", rank.node, rank.device),
                },
                size(rank.bytes),
                pid,
                transports.join("+"),
                rank.fallbacks.join("; "),
            ]
        });
    let speed = instance.predicted_decode_tokens_per_s.map(|predicted| {
        let measured = instance.measured_decode_tokens_per_s.map(|speed| format!(", {speed:.1} measured"));
        let drafts = Some((instance.accepted_tokens, instance.guessed_tokens)).filter(|&(_, all)| all > 0);
        let drafts = drafts.map(|(accepted, all)| format!("; {accepted} of {all} draft tokens were accepted"));
        format!(
            "decode: {predicted:.1} tokens/s predicted{}; the prediction is for {} tokens of context{}",
            measured.unwrap_or_default(),
            instance.predicted_depth.unwrap_or(0),
            drafts.unwrap_or_default()
        )
    });
    let prefill = instance.prefill.as_ref().map(|PrefillStatus { shape, from_tokens, state, error, .. }| match error {
        Some(error) => format!("prefill: done where it decodes, after a failure of its {error}"),
        None => format!(
            "prefill: {}, {shape}, for prompts of {from_tokens} new tokens or more",
            format!("{state:?}").to_lowercase()
        ),
    });
    let engine = instance.engine.map(|engine| format!(", {engine} engine")).unwrap_or_default();
    let (plan, details) = match instance.state {
        _ if instance.state == InstanceState::Failed || instance.ranks.is_empty() => (String::new(), Vec::new()),
        _ => (
            format!(", {shape}, context {context}, {kv_type} cache{engine}"),
            instance
                .notes
                .iter()
                .map(|note| format!("note: {note}"))
                .chain(speed)
                .chain(prefill)
                .chain([table(ranks)])
                .collect(),
        ),
    };
    let details: Vec<_> = instance.error.clone().into_iter().chain(details).collect();
    format!("{model}{aliases}: {state}{marks}{plan}\n{}", indent(&details.join("\n")))
}
