//! The RDMA transport: RC on InfiniBand and RoCE, and UC within Apple's rules on Thunderbolt.
#![allow(unsafe_code)]

mod abi;
mod budget;
mod connect;
mod device;
mod library;
mod link;
mod obstacle;
mod ports;
mod queue;
mod rules;
mod slot;
mod survey;

pub(crate) use connect::{Outcome, Ports, Search};
pub use survey::{RdmaDevice, RdmaGid, RdmaLinkLayer, RdmaPort, RdmaSurvey, rdma_survey};
