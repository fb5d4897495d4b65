//! Finds models on disk and downloads them from a Hugging Face hub.

mod config;
mod downloads;
mod error;
mod folders;
mod hash;
mod hub;
mod hub_cache;
mod name;
mod retry;
mod store;
mod transfer;
mod variant;

pub use config::StoreConfig;
pub use error::Error;
pub use name::ModelName;
pub use store::{LocalModel, Progress, Store};
