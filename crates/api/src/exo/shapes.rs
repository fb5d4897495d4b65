//! exo's `Instance` and `Shard`, written from a plan and read back as options.

use super::card::Card;
use crate::ApiError;
use crate::fields::Field;
use pyrosome_cluster::{Deployment, Options, Split, TransportChoice};
use pyrosome_planner::Plan;
use serde_json::{Map, Value, json};
use std::ops::Range;

pub(super) const SHARDINGS: [(&str, Split); 2] = [("Pipeline", Split::Pipeline), ("Tensor", Split::Tensor)];
pub(super) const METAS: [(&str, TransportChoice); 2] =
    [("MlxRing", TransportChoice::Tcp), ("MlxJaccl", TransportChoice::Rdma)];

pub(super) fn memory(bytes: u64) -> Value {
    json!({"inBytes": bytes})
}

/// A placement as exo sees it, with one runner on each node.
pub(super) struct Instance {
    pub id: String,
    is_tensor: bool,
    is_rdma: bool,
    /// Ids in the order of their ranks, each with its layers. `None` stands for all.
    pub nodes: Vec<(String, Option<Range<usize>>)>,
}

impl Instance {
    pub fn planned(id: String, plan: &Plan, options: &Options) -> Self {
        let layers = plan.layout.stages.iter().flat_map(|stage| stage.shares.iter().map(|_| stage.layers.clone()));
        let mut nodes: Vec<(String, Option<Range<usize>>)> = Vec::new();
        for (rank, layers) in plan.ranks.iter().zip(layers) {
            match nodes.iter_mut().find(|(node, _)| *node == rank.id) {
                Some((_, Some(known))) => known.end = layers.end,
                _ => nodes.push((rank.id.clone(), Some(layers))),
            }
        }
        let split = if plan.ranks.len() == 1 { options.split } else { plan.split };
        let is_tensor = matches!(split, Split::Tensor | Split::Expert);
        Self { id, is_tensor, is_rdma: options.transport == TransportChoice::Rdma, nodes }
    }

    /// One without a plan gets a runner on its coordinator, which can say why it has none.
    pub fn deployed(Deployment { status, options, plan, owner, .. }: &Deployment) -> Self {
        let Some(plan) = plan else {
            return Self {
                id: status.id.clone(),
                is_tensor: false,
                is_rdma: false,
                nodes: vec![(owner.clone(), None)],
            };
        };
        let mut transports = status.ranks.iter().flat_map(|rank| &rank.transports).peekable();
        let mut instance = Self::planned(status.id.clone(), plan, options);
        if transports.peek().is_some() {
            instance.is_rdma = transports.any(|transport| transport.to_string() == "rdma");
        }
        instance
    }

    pub fn runner(&self, node: &str) -> String {
        format!("{}-{node}", self.id)
    }

    /// Ranks find each other by themselves, so it lists no hosts or devices.
    pub fn json(&self, card: &Card) -> Value {
        let (mut shards, mut runners) = (Map::new(), Map::new());
        for (rank, (node, layers)) in self.nodes.iter().enumerate() {
            shards.insert(self.runner(node), shard(card, self.is_tensor, [rank, self.nodes.len()], layers.clone()));
            runners.insert(node.clone(), self.runner(node).into());
        }
        let assignments = json!({"modelId": card.id, "runnerToShard": shards, "nodeToRunner": runners});
        let mut inner = json!({"instanceId": self.id, "shardAssignments": assignments});
        if self.is_rdma {
            (inner["jacclDevices"], inner["jacclCoordinators"]) = (json!([]), json!({}));
            json!({"MlxJacclInstance": inner})
        } else {
            (inner["hostsByNode"], inner["ephemeralPort"]) = (json!({}), 0.into());
            json!({"MlxRingInstance": inner})
        }
    }
}

pub(super) fn shard(card: &Card, is_tensor: bool, [rank, ranks]: [usize; 2], layers: Option<Range<usize>>) -> Value {
    let layers = layers.unwrap_or(0..card.layers);
    let tag = if is_tensor { "TensorShardMetadata" } else { "PipelineShardMetadata" };
    json!({tag: {
        "modelCard": card.json(), "deviceRank": rank, "worldSize": ranks, "immediateException": false,
        "shouldTimeout": null, "startLayer": layers.start, "endLayer": layers.end, "nLayers": card.layers,
    }})
}

fn snake_case(name: &str) -> String {
    name.chars()
        .flat_map(|letter| letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase()))
        .collect()
}

/// As exo writes objects inside a stream. Tags and ids stay as they are.
pub(super) fn in_snake_case(value: Value, keys_are_ids: bool) -> Value {
    let Value::Object(fields) = value else { return value };
    let convert = |(key, value): (String, Value)| {
        let value = in_snake_case(value, matches!(&*key, "runnerToShard" | "nodeToRunner"));
        (if keys_are_ids || key.starts_with(char::is_uppercase) { key } else { snake_case(&key) }, value)
    };
    fields.into_iter().map(convert).collect()
}

/// A field of a state object, which exo takes in either case.
pub(super) fn field<'v>(object: &Field<'v>, camel_case: &str) -> Field<'v> {
    object.get(camel_case).or(object.get(&snake_case(camel_case)))
}

/// The content of a one-key object, with the choice that its key starts with.
fn variant<'v, T: Copy>(object: &Field<'v>, choices: [(&str, T); 2], end: &str) -> Result<(T, Field<'v>), ApiError> {
    let tags = choices.map(|(name, value)| (format!("{name}{end}"), value));
    let is_alone = object.required_object()?.len() == 1;
    let found = tags.iter().map(|(tag, value)| (*value, object.get(tag))).find(|(_, inner)| is_alone && inner.is_set());
    found.ok_or_else(|| object.invalid(format!("must have one key, {} or {}", tags[0].0, tags[1].0)))
}

pub(super) fn read_shard<'v>(shard: &Field<'v>) -> Result<(Split, Field<'v>), ApiError> {
    variant(shard, SHARDINGS, "ShardMetadata")
}

/// An instance's id, its model, and the options that give its nodes, their order, its split and its transport.
pub(super) fn read_instance<'v>(instance: &Field<'v>) -> Result<(&'v str, &'v str, Options), ApiError> {
    let (transport, inner) = variant(instance, METAS, "Instance")?;
    let assignments = field(&inner, "shardAssignments");
    let (runners, shards) = (field(&assignments, "nodeToRunner"), field(&assignments, "runnerToShard"));
    let mut ranks = Vec::new();
    for node in runners.required_object()?.keys() {
        let (split, shard) = read_shard(&shards.get(runners.get(node).required_text()?))?;
        ranks.push((field(&shard, "deviceRank").integer(0..=i64::MAX)?, node.clone(), split));
    }
    ranks.sort_by_key(|(rank, ..)| *rank);
    let mut options = Options::default();
    (options.transport, options.split) = (transport, ranks.first().ok_or_else(|| runners.invalid("is empty"))?.2);
    if ranks.iter().any(|(.., split)| *split != options.split) {
        return Err(shards.invalid("mixes pipeline and tensor shards; use one kind"));
    }
    options.on = ranks.into_iter().map(|(_, node, _)| node).collect();
    Ok((field(&inner, "instanceId").required_text()?, field(&assignments, "modelId").required_text()?, options))
}
