use super::router::Router;
use super::{ExpertExchange, ExpertStack};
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
    /// What the host does with a routing.
    ops: Vec<Op>,
}

impl Experts {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rules: pyrosome_checkpoint::Experts) -> Result<Self, Error> {
        let router = Router::load(loader, shard.index, rules)?;
        let stack = ExpertStack::load(loader, shard)?.map(Rc::new);
        let mut ops = vec![Op::CountRouting { layer: shard.index }];
        if let Some((_, placements)) = &loader.placements {
            let (placement, hidden) = (placements[&shard.index].clone(), loader.config.hidden);
            let exchange = Rc::new(ExpertExchange { placement, stack, hidden, per_token: rules.per_token });
            loader.exchanges.push(exchange.clone());
            ops.push(Op::Exchange(exchange));
        } else {
            ops.extend(loader.mixed_kernels.then_some(Op::ShareRouting));
            ops.extend(stack.map(Op::Experts));
        }
        Ok(Self { router, ops })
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
        pass.add_routed(states, shared, input, routing, &self.ops)
    }
}
