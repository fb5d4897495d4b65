//! Nodes, the instances placed on them, and the runners that hold their shards.
//!
//! The parts are `devices`, `files`, `prompts`, `instances` and `requests`. Each owns its state, uses only those before it, and
//! talks to its like on other nodes through the mesh. `node` wires them.

mod config;
mod devices;
mod error;
mod files;
mod in_flight;
mod instances;
mod keep_alive;
mod key;
mod log;
mod named;
mod node;
mod processes;
mod prompts;
mod requests;
#[cfg(test)]
mod simulation;
mod status;
mod stored;

pub use config::NodeConfig;
pub use devices::{CommBench, DeviceReport, EngineSpeeds, Inventories, answer_cases, time_engine};
pub use devices::{inventory_without_node, list_gpus, measure_device};
pub use error::Error;
pub use files::{Catalog, CatalogModel, DiskStatus, DownloadState, DownloadStatus, ModelCopy, Removal, RemovalStatus};
pub use instances::Demand;
pub use instances::{Abilities, InstanceState, InstanceStatus, ModelCard, PrefillStatus, RankStatus, Reranking};
pub use instances::{Fit, ListedModel, ModelDetails, ModelList, Resolution, SearchResult, SearchResults};
pub use keep_alive::KeepAlive;
pub use key::{load_key, owner_proof, store_key, stored_key};
pub use log::Log;
pub use named::{NameStatus, NamedModel, RequestDefaults};
pub use node::Node;
pub use processes::{
    CHECK_COMMAND, LIST_GPUS_COMMAND, MEASURE_COMMAND, RUNNER_COMMAND, TIME_COMMAND, TOKENIZER_COMMAND,
};
pub use prompts::remove_saved_prompts;
pub use pyrosome_mesh::PeerProblem;
pub use pyrosome_planner::{EngineChoice, Options, Split, TransportChoice, size};
pub use requests::{Excess, Generation, ModelTokenizer, PixelSource, Session};
pub use status::{Deployment, GpuStatus, LinkStatus, NodeStatus, SoleCopy, Status};
