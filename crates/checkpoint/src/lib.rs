//! Model file headers to one model description, and the geometry of its shards.

mod bind;
mod checkpoint;
mod config;
mod data_type;
mod describe;
mod encoding;
mod error;
mod families;
mod files;
mod gguf;
mod kv_type;
mod model;
mod needs;
mod quantize;
mod read;
mod rope;
mod safetensors;
mod shard;
mod shard_file;
mod source;
mod view;
mod weight;

pub use checkpoint::Checkpoint;
pub use config::{Clamp, Config, Experts, Latent, Scoring, Window};
pub use data_type::DataType;
pub use error::{Error, Problem};
pub use families::Family;
pub use files::{Disk, Files};
pub use gguf::{first_gguf_part, gguf_without_tensors};
pub use kv_type::KvType;
pub use model::{Model, Slice, TensorInfo};
pub use rope::Rope;
pub use shard::{LayerShard, Layout, Shard, Stage};
pub use shard_file::ShardFile;
pub use weight::{Part, Weight};
