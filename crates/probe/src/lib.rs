//! What this host has: cores, memory and network interfaces.
//!
//! Several nodes may run on one host, so each resource comes with an id that is equal for those that share it.

mod host;
mod memory;
mod network;

pub use host::{Cores, cores, host_name};
pub use memory::{Memory, memory};
pub use network::{Interface, interfaces, network_id};
