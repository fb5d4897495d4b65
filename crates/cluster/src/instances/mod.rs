//! Instances: the ledger of what is meant to run, placing it, and supervising its runners.
//!
//! A `Loader` writes a record into the `Registry`. The record's `Coordinator` has a `Placer` find its ranks, and starts
//! a run that calls each rank's `Host`.

mod abilities;
mod coordinator;
mod demand;
mod draft;
mod expert_load;
mod host;
mod ledger;
mod loader;
mod placing;
mod reconciler;
mod registry;
mod reservation;
mod run;
mod saving;
mod snapshot;
mod status;

pub use abilities::{Abilities, Reranking};
pub(crate) use coordinator::{Coordinator, Renew, Retry};
pub use demand::Demand;
pub(crate) use host::Host;
pub(crate) use ledger::{Record, Spec};
pub(crate) use loader::{Loader, Serving};
pub(crate) use placing::Placer;
pub use placing::{Fit, ListedModel, ModelCard, ModelDetails, ModelList, Resolution, SearchResult, SearchResults};
pub(crate) use registry::Registry;
pub(crate) use reservation::Reservations;
pub(crate) use run::{RunEncode, RunPixels, RunVocabulary, Submit};
pub(crate) use saving::{NodeState, Saver, WriteState};
pub(crate) use snapshot::Snapshot;
pub use status::{InstanceState, InstanceStatus, PrefillStatus, RankStatus};
