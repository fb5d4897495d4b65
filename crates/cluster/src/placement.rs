//! Where a model goes: a pure function of the model, the nodes and the user's choices.
//!
//! `auto` takes the fewest nodes that hold the model, so a model that fits on one stays there. Several nodes
//! use `tensor` if they are close, else `pipeline`. Shares follow threads, or free memory if they must.

use crate::{Options, Split, TransportChoice, size};
use pyrosome_checkpoint::{Layout, Model};
use pyrosome_comm::Transport;
use pyrosome_engine::RankConfig;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::time::Duration;

const MAX_RANKS: usize = 64;
/// With a longer round trip, two all-reduces per layer cost more than `tensor` gains.
const CLOSE: Duration = Duration::from_micros(250);
/// A default context may shrink to this to fit.
const LEAST_CONTEXT: usize = 2048;
/// Beyond one context, the KV pool takes up to this many tokens, and up to half of the memory that is left.
const SHARED_POOL_TOKENS: usize = 65_536;
const RUNNER_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub id: String,
    pub name: String,
    pub host: String,
    pub free_bytes: u64,
    pub threads: usize,
    pub round_trip: Duration,
    pub has_files: bool,
    /// Why it cannot take a shard of this model.
    pub unfit: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub split: Split,
    pub transport: Option<Transport>,
    /// In rank order, each with the memory set aside for it.
    pub ranks: Vec<(Candidate, u64)>,
    pub config: RankConfig,
}

/// The plan, or the reason that there is none.
pub(crate) fn place(model: &Model, nodes: &[Candidate], options: &Options) -> Result<Plan, String> {
    let transport = match options.transport {
        TransportChoice::Auto => None,
        TransportChoice::Shm => Some(Transport::Shm),
        TransportChoice::Tcp => Some(Transport::Tcp),
        TransportChoice::Rdma => return Err("this version has no RDMA transport; use --transport auto".into()),
    };
    if options.split == Split::Expert {
        return Err("this version has no expert split; use --split tensor, which also spreads experts".into());
    }
    let limit = model.config.context;
    if let Some(context) = options.context.filter(|context| !(2..=limit).contains(context)) {
        return Err(format!("--context {context} is outside the model's range of 2 to {limit} tokens"));
    }
    let usable = usable(nodes, options)?;
    let most = usable.len().min(MAX_RANKS);
    let counts = match options.nodes {
        Some(count) if !(1..=MAX_RANKS).contains(&count) => return Err(format!("--nodes must be 1 to {MAX_RANKS}")),
        Some(count) => count..=count,
        None if options.split != Split::Auto || !options.on.is_empty() => most.max(1)..=most.max(1),
        None => 1..=most.max(1),
    };
    if *counts.end() > usable.len() {
        let unfit = nodes.iter().filter_map(|node| Some(format!("; {} {}", node.name, node.unfit.as_ref()?)));
        let (wanted, reasons) = (counts.end(), unfit.collect::<String>());
        return Err(format!(
            "it needs {wanted} of the nodes, and {} can take it{reasons}; add one with --peer",
            usable.len()
        ));
    }

    let mut refusal = String::new();
    for chosen in counts.map(|count| &usable[..count]) {
        let close =
            chosen.iter().all(|node| node.host == chosen[0].host) || chosen.iter().all(|node| node.round_trip < CLOSE);
        let split = match options.split {
            Split::Auto if chosen.len() > 1 && close => Split::Tensor,
            Split::Auto => Split::Pipeline,
            explicit => explicit,
        };
        for share in [|node: &Candidate| node.threads as u64, |node: &Candidate| node.free_bytes] {
            let shares: Vec<u64> = chosen.iter().map(share).collect();
            let layout =
                if split == Split::Tensor { Layout::tensor(model, &shares) } else { Layout::pipeline(model, &shares) };
            match fit(model, layout, chosen, options) {
                Ok((ranks, config)) => return Ok(Plan { split, transport, ranks, config }),
                Err(reason) => refusal = reason,
            }
        }
    }
    Err(refusal)
}

/// The nodes to choose from, best first.
fn usable(nodes: &[Candidate], options: &Options) -> Result<Vec<Candidate>, String> {
    if options.on.is_empty() {
        let mut usable: Vec<_> = nodes.iter().filter(|node| node.unfit.is_none()).cloned().collect();
        usable.sort_by_key(|node| (!node.has_files, Reverse(node.free_bytes), node.name.clone(), node.id.clone()));
        return Ok(usable);
    }
    let mut named: Vec<Candidate> = Vec::new();
    for name in options.on.iter().map(|name| name.trim()) {
        let matches: Vec<_> =
            nodes.iter().filter(|node| node.id == name || node.name.eq_ignore_ascii_case(name)).collect();
        match matches[..] {
            [] => return Err(format!("no node that is up is named {name:?}; `pyrosome status` lists them")),
            [Candidate { unfit: Some(reason), .. }] => return Err(format!("{name} {reason}")),
            [node] if named.iter().all(|other| other.id != node.id) => named.push(node.clone()),
            [_] => return Err(format!("--on names {name} twice")),
            _ => return Err(format!("several nodes are named {name:?}; give their ids, or start them with --name")),
        }
    }
    Ok(named)
}

/// An estimate of what a runner takes besides weights and cache: itself, and the activations of a full step.
fn working_bytes(model: &Model) -> u64 {
    let config = &model.config;
    let chosen = config.experts.map_or(1, |experts| experts.per_token) as u64;
    let per_token = 4 * (chosen * (3 * config.ffn + config.hidden) as u64 + 6 * config.hidden as u64);
    RUNNER_BYTES + 512 * per_token
}

fn fit(
    model: &Model,
    layout: Layout,
    nodes: &[Candidate],
    options: &Options,
) -> Result<(Vec<(Candidate, u64)>, RankConfig), String> {
    let kv_type = options.kv_type.unwrap_or_default();
    let least = options.context.unwrap_or(model.config.context.min(LEAST_CONTEXT));
    let (mut needs, mut shortfalls, mut room) = (Vec::new(), Vec::new(), usize::MAX);
    for (rank, node) in nodes.iter().enumerate() {
        let shard = layout.shard(model, rank).ok_or("its layers cannot be divided")?;
        let fixed = shard.weight_bytes(model).saturating_add(working_bytes(model));
        let per_token = shard.kv_bytes(model, kv_type.data_type());
        let needed = fixed.saturating_add(per_token.saturating_mul(least as u64));
        if needed > node.free_bytes {
            shortfalls.push(format!("{} on {}, which has {} free", size(needed), node.name, size(node.free_bytes)));
        }
        room = room.min(
            node.free_bytes.saturating_sub(fixed).checked_div(per_token).map_or(usize::MAX, |tokens| tokens as usize),
        );
        needs.push((fixed, per_token));
    }
    if !shortfalls.is_empty() {
        return Err(format!(
            "with a context of {least} it needs {}; unload another model, add a node, or choose a smaller quantization",
            shortfalls.join(", and ")
        ));
    }
    let context = options.context.unwrap_or(model.config.context.min(room));
    let pool_tokens = context.max((room / 2).min(SHARED_POOL_TOKENS));
    let reserved = needs.into_iter().map(|(fixed, per_token)| fixed + per_token * pool_tokens as u64);
    Ok((
        nodes.iter().cloned().zip(reserved).collect(),
        RankConfig { model: model.clone(), layout, kv_type, context, pool_tokens, step_tokens: 512 },
    ))
}

#[cfg(test)]
mod tests;
