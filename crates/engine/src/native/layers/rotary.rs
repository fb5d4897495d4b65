use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::Weight;
use pyrosome_ggml::{Node, Rope, Tensor, Usage};

/// Rotary positions, which all layers share.
#[derive(Clone)]
pub(in crate::native) struct Rotary {
    rope: Rope,
    factors: Option<Tensor>,
}

impl Rotary {
    pub fn load(loader: &mut Loader) -> Result<Self, Error> {
        let pyrosome_checkpoint::Rope { size, base, position_scale, interleaved, ref factors, magnitude } =
            loader.config.rope;
        let factors = match factors {
            Some(factors) => Some(loader.constant(factors)?),
            None => loader.load(Weight::RopeFactors, Usage::Plain)?,
        };
        Ok(Self { rope: Rope { size, interleaved, base, position_scale, magnitude }, factors })
    }

    /// Rotates the first channels of `[size, heads, tokens]`.
    pub fn forward<'g>(&self, pass: &Pass<'g>, heads: Node<'g>) -> Node<'g> {
        let factors = self.factors.as_ref().map(|factors| pass.graph.node(factors));
        heads.rope(pass.graph.node(&pass.batch.positions), factors, self.rope)
    }
}
