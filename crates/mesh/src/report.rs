//! All that a node says about itself. Only the node writes its report, and the others pass it on.

use crate::wire::{decode, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

/// What stays the same while a node runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub id: String,
    /// Grows with every start.
    pub incarnation: u64,
    pub name: String,
    pub host: String,
    pub listen: SocketAddr,
    /// Equal for nodes that share a loopback interface.
    pub network: String,
    pub has_rdma: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{node} cannot use {address}: {error}")]
#[non_exhaustive]
pub struct PeerProblem {
    pub node: String,
    pub address: String,
    pub error: String,
}

impl PeerProblem {
    pub fn new(node: String, address: String, error: String) -> Self {
        Self { node, address, error }
    }
}

/// What one part of a node tells all nodes. [`section!`](crate::section) implements it.
pub trait Section: Serialize + DeserializeOwned + Clone + Default + PartialEq + Send + Sync + 'static {
    const NAME: &str;
    /// That of a node that has published none.
    fn blank() -> &'static Self;
}

#[macro_export]
macro_rules! section {
    ($visibility:vis struct $section:ident($content:ty)) => {
        #[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        $visibility struct $section(pub $content);
        $crate::section!($section);
    };
    ($section:ty) => {
        impl $crate::Section for $section {
            const NAME: &str = stringify!($section);
            fn blank() -> &'static Self {
                static BLANK: std::sync::LazyLock<$section> = std::sync::LazyLock::new(Default::default);
                &BLANK
            }
        }
    };
}

/// A section, which is decoded when it is first read.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Encoded(Vec<u8>, #[serde(skip)] OnceLock<Arc<dyn Any + Send + Sync>>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub profile: Profile,
    pub(crate) sequence: u64,
    pub leaving: bool,
    pub addresses: Vec<IpAddr>,
    /// The nodes to which it has a connection, whoever dialed.
    pub(crate) neighbours: BTreeSet<String>,
    /// The nodes that are up, but to which it has dialed no sound path.
    pub unreached: BTreeSet<String>,
    pub problems: Vec<PeerProblem>,
    pub(crate) sections: BTreeMap<String, Encoded>,
}

impl Report {
    pub(crate) fn new(profile: Profile) -> Self {
        let (addresses, neighbours, unreached, problems, sections) = Default::default();
        Self { profile, sequence: 0, leaving: false, addresses, neighbours, unreached, problems, sections }
    }

    pub(crate) fn version(&self) -> (u64, u64) {
        (self.profile.incarnation, self.sequence)
    }

    pub fn section<T: Section>(&self) -> &T {
        let Some(Encoded(bytes, value)) = self.sections.get(T::NAME) else { return T::blank() };
        value.get_or_init(|| Arc::new(decode::<T>(bytes).unwrap_or_default())).downcast_ref().unwrap_or(T::blank())
    }

    pub(crate) fn set_section<T: Section>(&mut self, section: T) {
        let bytes = encode(&section).unwrap_or_default();
        self.sections.insert(T::NAME.to_owned(), Encoded(bytes, OnceLock::from(Arc::new(section) as Arc<_>)));
    }
}
