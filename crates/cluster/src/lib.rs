//! Nodes, the instances placed on them, and the runners that hold their shards.

mod calls;
mod cards;
mod check;
mod comm_bench;
mod deployment;
mod embedding;
mod encoding;
mod error;
mod expert_load;
mod files;
mod gpus;
mod host;
mod identity;
mod in_flight;
mod instance;
mod inventory;
mod key;
mod launch;
mod ledger;
mod lexicon;
mod log;
mod measure;
mod membership;
mod mesh;
mod node;
mod placing;
mod reconciler;
mod rendezvous;
mod report;
mod session;
mod state;
mod status;
mod steward;
mod stored;
mod wire;

pub use cards::ModelCard;
pub use check::{DeviceCheck, DeviceReport, EngineSpeeds, answer_cases, time_engine};
pub use comm_bench::CommBench;
pub use deployment::Deployment;
pub use encoding::Excess;
pub use error::Error;
pub use files::{Catalog, CatalogModel, DiskStatus, DownloadState, DownloadStatus, ModelCopy, Removal, SoleCopy};
pub use gpus::list_gpus;
pub use inventory::{Inventories, inventory_without_node, take_inventory};
pub use key::{load_key, owner_proof, store_key, stored_key};
pub use lexicon::Lexicon;
pub use log::Log;
pub use measure::{measure_device, measure_gpu};
pub use node::{Node, NodeConfig};
pub use pyrosome_planner::{EngineChoice, Options, Split, TransportChoice, size};
pub use session::{Generation, Session};
pub use status::{GpuStatus, InstanceState, InstanceStatus, LinkStatus, NodeStatus, PeerProblem, RankStatus, Status};

/// The arguments with which a node starts its own executable: as a runner, as a tokenizer for GGUF files, to
/// measure a device, to list the GPUs, to check a device against known answers, and to time an engine on it.
pub const RUNNER_COMMAND: &str = "internal-runner";
pub const TOKENIZER_COMMAND: &str = "internal-tokenizer";
pub const MEASURE_COMMAND: &str = "internal-measure";
pub const LIST_GPUS_COMMAND: &str = "internal-list-gpus";
pub const CHECK_COMMAND: &str = "internal-check";
pub const TIME_COMMAND: &str = "internal-time";

/// Locks shared state that stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
