//! The layers that families are made of. Sharding lives here, so a family reads like single-device code.

mod attention;
mod embedding;
mod expert_exchange;
mod expert_stack;
mod experts;
mod feed_forward;
mod linear;
mod norm;

pub(super) use attention::Attention;
pub(super) use embedding::Embedding;
pub(super) use expert_exchange::{ExpertExchange, Transit};
pub(super) use expert_stack::{ExpertStack, Routed};
pub(super) use experts::{Experts, Routing};
pub(super) use feed_forward::FeedForward;
pub(super) use norm::RmsNorm;
