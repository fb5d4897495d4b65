//! The layers that blocks are made of. Sharding lives here, so a block reads like single-device code.

mod attention;
mod borrowed_experts;
mod cached_heads;
mod delta_rule;
mod embedding;
mod expert_exchange;
mod expert_stack;
mod experts;
mod feed_forward;
mod latent_attention;
mod linear;
mod norm;
mod pair_graph;
mod paired_experts;
mod rotary;
mod router;

pub(super) use attention::Attention;
pub(super) use delta_rule::DeltaRule;
pub(super) use embedding::Embedding;
pub(super) use expert_exchange::{ExpertExchange, Transit};
pub(super) use experts::Experts;
pub(super) use feed_forward::FeedForward;
pub(super) use latent_attention::LatentAttention;
pub(super) use norm::RmsNorm;
pub(super) use paired_experts::{ExpertPorts, PairedExperts, Routed};
pub(super) use rotary::Rotary;
pub(super) use router::Routing;
