//! The planner's ranking as `plan --json` and its route show it.

use crate::{ApiError, App};
use pyrosome_checkpoint::{KvType, Model};
use pyrosome_cluster::{Error, Options, Resolution};
use pyrosome_planner::{EngineKind, Plan, PlannedRank, Ranking, Rejection, Split};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preview {
    /// The name to load: a short name's with its repository and quantization.
    #[serde(default)]
    pub model: String,
    /// Of its weights on the hub, if no node has them.
    #[serde(default)]
    pub download_bytes: Option<u64>,
    /// Best first.
    pub plans: Vec<PreviewPlan>,
    /// That of the plans.
    pub depth: Option<usize>,
    pub rejected: Vec<Rejection>,
    /// What converting the model's weights costs, and why the first plan's context is short if it is.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct PreviewPlan {
    pub engine: EngineKind,
    pub split: Split,
    pub shape: String,
    /// The tokens of context at which the speeds are predicted.
    pub depth: usize,
    pub decode_tokens_per_s: f64,
    /// For a long prompt, on the nodes that prefill if it has any.
    pub prefill_tokens_per_s: f64,
    /// What plans are ranked by.
    pub turn_s: f64,
    pub context: usize,
    /// Under the expert split, of each rank.
    pub pool_tokens: usize,
    /// How many requests can run at once.
    pub sequences: usize,
    pub step_tokens: usize,
    pub kv_type: KvType,
    pub nodes: Vec<PreviewNode>,
    pub prefill_nodes: Vec<PreviewNode>,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct PreviewNode {
    pub name: String,
    /// Weights, KV pool and compute buffers.
    pub bytes: u64,
    pub weight_bytes: u64,
    /// `CPU`, or a GPU's name. A node is listed once for each device that takes a rank.
    pub device: String,
    /// How much of `bytes` lies on the GPU, and in RAM. Unified memory counts as both.
    pub gpu_bytes: u64,
    pub ram_bytes: u64,
    /// How many layers keep their experts in RAM beside a GPU.
    pub ram_expert_layers: usize,
}

impl App {
    /// A model that no node has is described by `stand_in`, or else by its headers on the hub.
    pub(crate) async fn preview(
        &self,
        name: &ModelName,
        stand_in: Option<Model>,
        options: &Options,
    ) -> Result<Preview, ApiError> {
        let Resolution { model, note } = self.node.resolve(name, options, false).await?;
        let (ranking, download_bytes) = match self.node.plan(&model, stand_in, options).await {
            Err(Error::UnknownModel(_)) if matches!(model, ModelName::Hub { .. }) => {
                let (description, bytes) = self.node.describe_on_hub(&model, options.engine).await?;
                (self.node.plan(&model, Some(description), options).await?, Some(bytes))
            }
            ranking => (self.or_nearest(ranking).await?, None),
        };
        let mut preview = Preview { model: model.to_string(), download_bytes, ..ranking.into() };
        preview.notes.splice(..0, note);
        Ok(preview)
    }
}

impl From<Ranking> for Preview {
    fn from(ranking: Ranking) -> Self {
        let node = |rank: PlannedRank| PreviewNode {
            bytes: rank.bytes,
            weight_bytes: rank.weight_bytes,
            device: rank.device().to_owned(),
            gpu_bytes: rank.gpu_bytes(),
            ram_bytes: rank.ram_bytes(),
            ram_expert_layers: rank.ram_expert_layers().len(),
            name: rank.name,
        };
        let plan = |plan: Plan| PreviewPlan {
            engine: plan.engine,
            split: plan.split,
            shape: plan.shape(),
            decode_tokens_per_s: plan.decode_tokens_per_s,
            depth: plan.depth,
            prefill_tokens_per_s: plan.prompt_tokens_per_s(),
            turn_s: plan.turn_s(),
            context: plan.context,
            pool_tokens: plan.pool_tokens,
            sequences: plan.total_sequences(),
            step_tokens: plan.step_tokens,
            kv_type: plan.kv_type,
            prefill_nodes: plan.prefill.into_iter().flat_map(|prefill| prefill.plan.ranks).map(node).collect(),
            nodes: plan.ranks.into_iter().map(node).collect(),
        };
        let notes = ranking.plans.first().map(Plan::all_notes).unwrap_or_default();
        Self {
            model: String::new(),
            download_bytes: None,
            depth: ranking.plans.first().map(|plan| plan.depth),
            plans: ranking.plans.into_iter().map(plan).collect(),
            rejected: ranking.rejected,
            notes,
        }
    }
}
