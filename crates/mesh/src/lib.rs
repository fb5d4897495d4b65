//! Who is in the cluster, and how to call them: identity, discovery, paths, membership and typed calls.
//!
//! It knows nothing of what nodes do. Those who use it publish [`Section`]s and serve [`Call`]s of their own.

mod addresses;
mod bulk;
mod calls;
mod connect;
mod discovery;
mod gossip;
mod listener;
mod members;
mod mesh;
mod path;
mod report;
mod runtime;
mod targets;
mod tcp;
mod wire;

pub use calls::{Call, Callee, Caller, Reply, Unreachable};
pub use discovery::Discovery;
pub use members::Members;
pub use mesh::{Mesh, Replica};
pub use path::{BulkStream, Connection, Path, Quality, Target, Transport};
pub use report::{PeerProblem, Profile, Report, Section};
pub use runtime::{SIMULATION, Simulation, blocking, clock, detached, lock, random, spawn, spawn_scoped};
pub use tcp::Tcp;
pub use wire::{Channel, HEARTBEAT, Reader, SILENCE, Writer, decode, encode, within};
