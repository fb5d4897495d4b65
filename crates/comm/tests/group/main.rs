//! Groups of threads, through the public interface.

#[path = "../common/mod.rs"]
mod common;

mod collectives;
mod failures;
mod keys;
mod messages;
mod rdma;
mod rings;
mod setup;
