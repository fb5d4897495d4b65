//! Model file headers to one model description, and the geometry of its shards.

mod checkpoint;
mod config;
mod data_type;
mod describe;
mod error;
mod families;
mod gguf;
mod kv_type;
mod model;
mod quantize;
mod rope;
mod safetensors;
mod shard;
mod source;
mod weight;

pub use checkpoint::Checkpoint;
pub use config::{Clamp, Config, Experts, Latent, Scoring, Window};
pub use data_type::DataType;
pub use error::{Error, Problem};
pub use families::Family;
pub use kv_type::KvType;
pub use model::{Model, Slice, TensorInfo};
pub use rope::Rope;
pub use shard::{LayerShard, Layout, Shard, Stage};
pub use weight::{Part, Weight};
