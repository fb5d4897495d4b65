//! Processors other than x86 use ggml's kernels throughout.

use crate::ops::Pairing;
use crate::{Kind, Node, Tensor};

pub(crate) fn multiplies(_: Kind) -> bool {
    false
}

pub(crate) fn project<'g>(_: Node<'g>, _: &Tensor, _: Pairing<'g>) -> Option<Node<'g>> {
    None
}

pub(crate) fn attend<'g>(_: [Node<'g>; 4], _: Option<Node<'g>>, _: f32) -> Option<Node<'g>> {
    None
}
