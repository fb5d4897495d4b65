use super::linear::Linear;
use super::{ExpertExchange, ExpertStack};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use crate::native::program::Op;
use pyrosome_checkpoint::{LayerShard, Part};
use pyrosome_ggml::{Indices, Node, Usage};
use std::rc::Rc;

/// For each token, its chosen experts and their weights, both `[per_token, tokens]`.
#[derive(Clone, Copy)]
pub(in crate::native) struct Routing<'g> {
    pub experts: Indices<'g>,
    pub weights: Node<'g>,
}

/// A mixture of experts. A rank holds some inner columns of each, or some whole ones.
pub(in crate::native) struct Experts {
    router: Linear<1>,
    count: usize,
    per_token: usize,
    /// What the host does with a routing.
    ops: Vec<Op>,
}

impl Experts {
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Self, Error> {
        let experts = loader.config.experts.ok_or(Error::Plan)?;
        let router = Linear::load(loader, shard.index, [Part::Router], Usage::Plain)?.ok_or(Error::Plan)?;
        let (stack, per_token) = (ExpertStack::load(loader, shard)?.map(Rc::new), experts.per_token);
        let mut ops = vec![Op::CountRouting { layer: shard.index }];
        if let Some((_, placements)) = &loader.placements {
            let (placement, hidden) = (placements[shard.index].clone(), loader.config.hidden);
            let exchange = Rc::new(ExpertExchange { placement, stack, hidden, per_token });
            loader.exchanges.push(exchange.clone());
            ops.push(Op::Exchange(exchange));
        } else {
            ops.extend(loader.mixed_kernels.then_some(Op::ShareRouting));
            ops.extend(stack.map(Op::Experts));
        }
        Ok(Self { router, count: experts.count, per_token, ops })
    }

    /// A softmax over each token's best experts, times `scale`.
    pub fn route<'g>(&self, pass: &Pass<'g>, input: Node<'g>, scale: f32) -> Routing<'g> {
        let [scores] = self.router.forward(pass.graph, input);
        let tokens = scores.shape()[1];
        let experts = scores.top_k(self.per_token);
        let chosen = scores.reshape([1, self.count, tokens]).rows(experts.node());
        Routing { experts, weights: chosen.reshape([self.per_token, tokens, 1]).softmax().scale(scale) }
    }

    /// `states` plus the weighted sum of the chosen experts, over all ranks.
    pub fn add<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>, input: Node<'g>, routing: Routing<'g>) -> Node<'g> {
        pass.add_routed(states, input, routing, &self.ops)
    }
}
