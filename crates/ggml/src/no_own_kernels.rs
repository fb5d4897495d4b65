//! Processors other than x86 use ggml's kernels throughout.

use crate::ops::Pairing;
use crate::{Cached, Kind, Node, Pairs, Tensor};

pub(crate) fn are_widest() -> bool {
    false
}

pub(crate) fn failed_instructions() -> &'static [&'static str] {
    &[]
}

pub(crate) fn multiplies(_: Kind, _: usize) -> bool {
    false
}

pub(crate) fn project<'g>(_: Node<'g>, _: &Tensor, _: Pairing<'g>) -> Option<Node<'g>> {
    None
}

pub(crate) fn project_gated<'g>(_: Node<'g>, _: &Tensor, _: Option<Pairs<'g>>) -> Option<Node<'g>> {
    None
}

pub(crate) fn gelu(_: Node<'_>, _: bool) -> Option<Node<'_>> {
    None
}

pub(crate) fn weighted_norm<'g>(_: Node<'g>, _: Node<'g>, _: f32) -> Option<Node<'g>> {
    None
}

pub(crate) fn top_k(_: Node<'_>, _: usize) -> Option<Node<'_>> {
    None
}

pub(crate) fn padded_halves(_: Node<'_>, _: [usize; 3]) -> Node<'_> {
    unreachable!("`attends` is false for every cache")
}

pub(crate) fn attends(_: Kind, _: [usize; 2]) -> bool {
    false
}

pub(crate) fn attend<'g>(_: Node<'g>, _: Cached<'g>, _: Node<'g>, _: Node<'g>) -> Node<'g> {
    unreachable!("`attends` is false for every cache")
}
