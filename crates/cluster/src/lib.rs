//! Nodes, the instances placed on them, and the runners that hold their shards.

mod calls;
mod error;
mod files;
mod host;
mod instance;
mod key;
mod launch;
mod membership;
mod network;
mod node;
mod options;
mod placement;
mod session;
mod status;
mod wire;

pub use error::Error;
pub use key::{load_key, owner_proof, store_key, stored_key};
pub use node::{Node, NodeConfig, detect_memory, detect_threads};
pub use options::{Options, Split, TransportChoice};
pub use session::{Generation, Session};
pub use status::{
    DownloadStatus, InstanceState, InstanceStatus, LinkStatus, NodeStatus, PeerProblem, RankStatus, Status, size,
};

/// The arguments with which a node starts its own executable as a runner, and as a tokenizer for GGUF files.
pub const RUNNER_COMMAND: &str = "internal-runner";
pub const TOKENIZER_COMMAND: &str = "internal-tokenizer";

/// Locks shared state that stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
