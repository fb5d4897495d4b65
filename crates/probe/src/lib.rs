//! What this host has: cores, memory, network interfaces and RDMA, and what is wrong with them.
//!
//! Several nodes may run on one host, so each resource comes with an id that is equal for those that share it.
//!
//! An [`Inventory`] is the text that a host's tools printed. [`diagnose`] is a pure function of inventories, so any
//! system can judge any other.

mod affinity;
mod darwin;
mod doctor;
mod facts;
mod host;
mod inventory;
mod limits;
mod memory;
mod network;
mod parent;

pub use affinity::confine;
pub use doctor::{Cable, CableEnd, Code, Diagnosis, Finding, HostSummary, Severity, diagnose};
pub use host::{Cores, cores, host_name, machine_id, operating_system};
pub use inventory::{Build, BuildGpu, ClusterView, Examination, Inventory, SavedError};
pub use limits::{open_file_limit, raise_open_file_limit, return_freed_memory};
pub use memory::{Memory, memory};
pub use network::{Interface, interfaces, network_id};
pub use parent::end_with_parent;
