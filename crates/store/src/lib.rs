//! Finds models on disk, downloads them from a Hugging Face hub, and shares them and their shards with other nodes.

mod address;
mod apps;
mod catalog;
mod choice;
mod config;
mod disk;
mod download;
mod entries;
mod error;
mod folders;
mod found;
mod hash;
mod hashes;
mod hub;
mod hub_cache;
mod manifest;
mod meaning;
mod name;
mod partial;
mod peer;
mod preflight;
mod progress;
mod recent;
mod remote;
mod retry;
mod search;
mod shards;
mod short_names;
mod stamp;
mod store;
mod transfer;
mod variant;
mod vocabulary;
mod writer;

pub use catalog::{Extent, Held, Holdings, Location, StoredModel};
pub use choice::{Chosen, HubVariant};
pub use config::{StoreConfig, expand_home, path_variable};
pub use disk::{Space, space};
pub use error::Error;
pub use found::LocalModel;
pub use manifest::Content;
pub use meaning::{Binding, Candidates};
pub use name::ModelName;
pub use peer::{Peer, Stream};
pub use progress::{Activity, Progress, Sample};
pub use search::Listing;
pub use shards::{Cut, RankFiles, Shards};
pub use short_names::{Shorthand, short_names, short_names_with, suggestion, suggestion_among};
pub use stamp::Stamp;
pub use store::{Received, Store, Whole};
pub use variant::Choices;

/// Locks shared state that stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
