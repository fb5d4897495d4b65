//! Model file headers to one model description, and the geometry of its shards.

mod checkpoint;
mod config;
mod data_type;
mod describe;
mod error;
mod gguf;
mod kv_type;
mod model;
mod quantize;
mod safetensors;
mod shard;
mod source;
mod weight;

pub use checkpoint::Checkpoint;
pub use config::{Config, Experts, Family, Rope};
pub use data_type::DataType;
pub use error::{Error, Problem};
pub use kv_type::KvType;
pub use model::{Model, Slice, TensorInfo};
pub use shard::{LayerShard, Layout, Shard, Stage};
pub use weight::{Part, Weight};
