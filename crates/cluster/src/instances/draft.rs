//! The small model that drafts tokens for an instance. It runs whole in the runner of rank 0.

use crate::devices::ASSUMED_SPEED;
use pyrosome_checkpoint::Model;
use pyrosome_engine::RankConfig;
use pyrosome_planner::{Machine, Options, Plan, Topology, rank};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};

/// Longer sequences get drafts from their context alone.
const MOST_CONTEXT: usize = 8192;
/// Models of one family pad their vocabularies by less than this part.
const PADDING_DIVISOR: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Draft {
    pub name: ModelName,
    pub config: RankConfig,
    /// What it adds to its runner.
    pub bytes: u64,
}

/// The API has made sure that only the owner's command line names a path.
pub(crate) fn draft_name(options: &Options) -> Option<Result<ModelName, String>> {
    let text = options.draft.as_deref()?;
    let name = if text.starts_with('/') { ModelName::from_command_line(text) } else { ModelName::parse(text) };
    Some(name.map_err(|error| error.to_string()))
}

impl Draft {
    pub fn new(name: ModelName, draft: Model, model: &Model, options: &Options) -> Result<Self, String> {
        let sizes = [&draft, model].map(|model| model.config.vocabulary);
        if draft.libllama.is_some() {
            return Err("it is of no native family".to_owned());
        } else if draft.config.is_recurrent() {
            return Err("its recurrent layers cannot take back a token that was drafted".to_owned());
        } else if sizes[0].abs_diff(sizes[1]) > sizes[1] / PADDING_DIVISOR {
            return Err(format!("it has {} tokens and the model {}", sizes[0], sizes[1]));
        }
        let mut own = Options::default();
        let wanted = options.context.or(options.pool).unwrap_or(model.config.context);
        let context = wanted.max(2).min(draft.config.context).min(MOST_CONTEXT);
        (own.context, own.pool) = (Some(context), Some(context));
        let (free_bytes, speed) = (1 << 40, ASSUMED_SPEED);
        let machine = Machine { free_bytes, speed, threads: 1, cores: 1, has_files: true, ..Machine::default() };
        let ranking = rank(&draft, &Topology { machines: vec![machine], links: Vec::new() }, &own);
        let plan = ranking.plans.first().cloned().ok_or_else(|| ranking.refusal())?;
        let capacity = plan.capacity();
        let Plan { layout, kv_type, ranks, .. } = plan;
        let config = RankConfig { model: draft, layout, kv_type, capacity, overlaps_sums: false };
        Ok(Self { name, config, bytes: ranks[0].bytes })
    }
}
