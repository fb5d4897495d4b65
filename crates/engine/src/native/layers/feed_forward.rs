use super::linear::Linear;
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part};
use pyrosome_ggml::{Node, Usage};

/// A SwiGLU block, sharded by its inner columns.
pub(in crate::native) struct FeedForward(Option<(Linear<2>, Linear<1>)>);

impl FeedForward {
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Self, Error> {
        let gate_up = Linear::load(loader, shard.index, [Part::Gate, Part::Up], Usage::Matrix)?;
        Ok(Self(gate_up.zip(Linear::load(loader, shard.index, [Part::Down], Usage::Matrix)?)))
    }

    /// This rank's part of the output, if it has a share.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Option<Node<'g>> {
        let (gate_up, down) = self.0.as_ref()?;
        let [gate, up] = gate_up.forward(pass.graph, input);
        let [output] = down.forward(pass.graph, gate.swiglu(up));
        Some(output)
    }
}
