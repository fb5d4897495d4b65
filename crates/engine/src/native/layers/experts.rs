use super::expert_stack::ExpertStack;
use super::router::Router;
use super::{ExpertExchange, PairedExperts};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use crate::native::program::Op;
use pyrosome_checkpoint::LayerShard;
use pyrosome_ggml::Node;
use std::rc::Rc;

/// A mixture of experts. A rank holds some inner columns of each, or some whole ones.
pub(in crate::native) struct Experts {
    router: Router,
    layer: usize,
    follower: Follower,
}

/// Who acts on a routing.
enum Follower {
    /// Reading it back would stop a GPU twice in each layer.
    Gpu(Box<ExpertStack>),
    Host(Vec<Op>),
}

impl Experts {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rules: pyrosome_checkpoint::Experts) -> Result<Self, Error> {
        let router = Router::load(loader, shard.index, rules)?;
        let shares_routing = loader.layers_with_shared_routing.contains(&shard.index);
        let is_on_its_own = loader.placements.is_none() && !shares_routing;
        let stack = match ExpertStack::load(loader, shard)? {
            Some(stack) if is_on_its_own && stack.on_gpu && stack.experts == (0..rules.count) => {
                return Ok(Self { router, layer: shard.index, follower: Follower::Gpu(stack.into()) });
            }
            stack => stack.map(|stack| PairedExperts::new(loader, stack)).transpose()?.map(Rc::new),
        };
        let mut ops = vec![Op::CountRouting { layer: shard.index }];
        if let Some((_, placements)) = &loader.placements {
            let (placement, hidden) = (placements[&shard.index].clone(), loader.config.hidden);
            let exchange = Rc::new(ExpertExchange { placement, stack, hidden, per_token: rules.per_token });
            loader.exchanges.push(exchange.clone());
            ops.push(Op::Exchange(exchange));
        } else {
            ops.extend(shares_routing.then_some(Op::ShareRouting));
            ops.extend(stack.map(Op::Experts));
        }
        Ok(Self { router, layer: shard.index, follower: Follower::Host(ops) })
    }

    /// `states` plus `shared` plus the weighted sum of the chosen experts, over all ranks.
    pub fn add<'g>(
        &self,
        pass: &mut Pass<'g>,
        states: Node<'g>,
        shared: Option<Node<'g>>,
        input: Node<'g>,
    ) -> Node<'g> {
        let routing = self.router.route(pass, input);
        match &self.follower {
            Follower::Host(ops) => pass.add_routed(states, shared, input, routing, ops),
            Follower::Gpu(stack) => {
                let mixed = stack.mix(pass.graph, input, routing);
                pass.count_later(self.layer, routing);
                pass.add(states, Some(shared.map_or(mixed, |shared| mixed + shared)))
            }
        }
    }
}
