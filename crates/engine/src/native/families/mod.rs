//! One file per model family, each describing one layer.

mod granite_moe;
mod llama;

use super::loader::Loader;
use super::pass::Pass;
use crate::Error;
use pyrosome_checkpoint::{Family, LayerShard};
use pyrosome_ggml::{Node, Tensor};

pub(super) trait Block {
    fn forward<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>) -> Node<'g>;
}

pub(super) fn load_block(
    loader: &mut Loader,
    shard: &LayerShard,
    rope: Option<&Tensor>,
) -> Result<Box<dyn Block>, Error> {
    Ok(match loader.config.family {
        Family::Llama => Box::new(llama::Llama::load(loader, shard, rope)?),
        Family::GraniteMoe => Box::new(granite_moe::GraniteMoe::load(loader, shard, rope)?),
        _ => return Err(Error::Plan),
    })
}
