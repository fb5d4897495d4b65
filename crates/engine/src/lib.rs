//! What a runner process runs: layers, model families, the KV pool, the scheduler and sampling.

mod error;
mod measure;
mod native;
mod request;
pub mod runner;
mod sampling;
mod scheduler;
mod step;

pub use measure::{Measurement, measure};
pub use native::RankConfig;
pub use pyrosome_checkpoint::KvType;
pub use pyrosome_ggml::{kernels, unused_cpu_features};
pub use request::{Event, Failure, Finish, Logprobs, Request, Sampling, Token};

use error::Error;
