//! Dispatch, combine and Engram between ranks that are threads.

#[path = "../common/mod.rs"]
mod common;

mod bootstrap;
mod engram;
mod errors;
mod hosts;
mod layouts;
mod masks;
mod numbers;
mod overlap;
mod reference;
