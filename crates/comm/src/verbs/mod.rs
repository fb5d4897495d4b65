//! The RDMA transport: RC on InfiniBand and RoCE, and UC within Apple's rules on Thunderbolt.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "the link follows")]

mod abi;
mod device;
mod library;
mod rules;
mod survey;

pub use survey::{RdmaDevice, RdmaGid, RdmaLinkLayer, RdmaPort, RdmaSurvey, rdma_survey};
