//! The operations that graphs are made of. Shapes list the innermost dimension first.

use crate::context::RawTensor;
use crate::{Builder, Kind, Tensor, own_kernels};
use llama_cpp_sys_2 as sys;
use std::ops::Range;
use std::ptr::null_mut;

/// A value in the open segment of a graph.
#[derive(Clone, Copy)]
pub struct Node<'g> {
    pub(crate) raw: RawTensor,
    pub(crate) builder: &'g Builder,
    pub(crate) segment: usize,
}

/// Indices known to be in range. ggml does not check those that choose experts.
#[derive(Clone, Copy)]
pub struct Indices<'g> {
    pub(crate) node: Node<'g>,
    pub(crate) bound: usize,
}

impl<'g> Indices<'g> {
    pub fn node(self) -> Node<'g> {
        self.node
    }
}

/// Tokens, each with an expert that it takes. Both lists are `[1, pairs]`, and run fastest in order of experts.
#[derive(Clone, Copy)]
pub struct Pairs<'g> {
    pub tokens: Indices<'g>,
    pub experts: Indices<'g>,
}

/// Which inputs of a product meet which of its matrices.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only the kernels for x86 read it"))]
pub(crate) enum Pairing<'g> {
    None,
    ByRow(Indices<'g>),
    Spread(Pairs<'g>),
    Sum(Pairs<'g>, Node<'g>),
}

/// Rotary position embedding.
#[derive(Clone, Copy)]
pub struct Rope {
    /// How many of a head's first channels rotate.
    pub size: usize,
    /// Rotates neighbouring channels together, where the default pairs their two halves.
    pub interleaved: bool,
    pub base: f32,
    pub position_scale: f32,
    /// What the rotated channels are multiplied by.
    pub magnitude: f32,
}

/// Describes one ggml operation in the graph of `$node`.
macro_rules! op {
    ($node:expr, $function:ident($($argument:expr),*)) => {{
        let builder = $node.builder;
        // SAFETY: the context has room, and the builder keeps every operand alive. ggml checks shapes and
        // the bounds of views here, and aborts rather than describe an operation that would overrun.
        builder.wrap(unsafe { sys::$function(builder.context(), $($argument),*) })
    }};
}
pub(crate) use op;

impl<'g> Node<'g> {
    pub(crate) fn operand(self) -> RawTensor {
        assert_eq!(self.segment, self.builder.open_segment(), "a node was used after its segment ended");
        self.raw
    }

    pub(crate) fn beside(self, other: Node<'_>) -> RawTensor {
        assert!(std::ptr::eq(self.builder, other.builder), "a node of another graph");
        other.operand()
    }

    pub(crate) fn description(&self) -> &sys::ggml_tensor {
        // SAFETY: the builder keeps the description alive, and callers copy fields out before the next operation.
        unsafe { &*self.raw }
    }

    pub(crate) fn is_view(self) -> bool {
        !self.description().view_src.is_null()
    }

    pub fn shape(self) -> [usize; 3] {
        std::array::from_fn(|axis| self.description().ne[axis] as usize)
    }

    fn view(self, shape: [usize; 3], strides: [usize; 2], offset: usize) -> Self {
        let [columns, rows, count] = shape.map(|size| size as i64);
        op!(self, ggml_view_3d(self.operand(), columns, rows, count, strides[0], strides[1], offset))
    }

    pub fn kind(self) -> Kind {
        Kind(self.description().type_)
    }

    fn bytes(self, values: usize) -> usize {
        self.kind().bytes(values)
    }

    /// A view of `range` along `axis`.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        let (mut shape, strides) = (self.shape(), self.description().nb);
        assert!(range.start < range.end && range.end <= shape[axis], "a slice is out of range");
        if range.len() == shape[axis] {
            return self;
        }
        shape[axis] = range.len();
        let offset = if axis == 0 { self.bytes(range.start) } else { range.start * strides[axis] };
        // Some operations insist on the stride of a lone matrix, though they never take it.
        self.view(shape, [strides[1], if shape[2] == 1 { strides[1] * shape[1] } else { strides[2] }], offset)
    }

    /// Views `[heads * size, rows]` as `[size, heads, rows]`.
    pub fn split_heads(self, size: usize) -> Self {
        let [columns, rows, _] = self.shape();
        self.view([size, columns / size, rows], [self.bytes(size), self.description().nb[1]], 0)
    }

    /// Views contiguous `[size, heads, rows]` as `[heads * size, rows]`. Unlike `reshape`, it fuses with what is around it.
    pub fn merge_heads(self) -> Self {
        let ([size, heads, rows], strides) = (self.shape(), self.description().nb);
        assert_eq!(strides[1], self.bytes(size), "the heads lie apart");
        self.view([size * heads, rows, 1], [strides[2], strides[2] * rows], 0)
    }

    /// Adds up `[columns, terms, rows]` to `[columns, rows]`, in the order of nodes that back ends fuse.
    pub fn sum_terms(self) -> Self {
        let ([columns, terms, rows], strides) = (self.shape(), self.description().nb);
        if terms == 1 {
            return self.reshape([columns, rows, 1]);
        }
        let term = |index: usize| self.view([columns, rows, 1], [strides[2], strides[2] * rows], index * strides[1]);
        let terms: Vec<_> = (0..terms).map(term).collect();
        terms.iter().for_each(|&term| self.builder.compute(term));
        let sum = terms[1..].iter().fold(terms[0], |sum, &term| sum + term);
        self.builder.compute(sum);
        sum
    }

    /// Views `[columns, rows, count]` as `[columns, count, rows]`.
    pub fn swap_outer(self) -> Self {
        op!(self, ggml_permute(self.operand(), 0, 2, 1, 3))
    }

    /// Copies `[columns, rows, count]` as `[rows, columns, count]`.
    pub fn transposed(self) -> Self {
        op!(self, ggml_transpose(self.operand())).contiguous()
    }

    /// Copies it only if it has another type.
    pub fn cast(self, kind: Kind) -> Self {
        if self.kind() == kind { self } else { op!(self, ggml_cast(self.operand(), kind.0)) }
    }

    /// Repeats it along each axis, up to `shape`.
    pub fn repeated(self, shape: [usize; 3]) -> Self {
        let [columns, rows, count] = shape.map(|size| size as i64);
        op!(self, ggml_repeat_4d(self.operand(), columns, rows, count, 1))
    }

    /// Takes its values as indices. Any that is not below `bound` becomes the nearest that is.
    pub fn to_indices(self, bound: usize) -> Indices<'g> {
        Indices { node: self.clamp(0.0, (bound - 1) as f32).cast(Kind::I32), bound }
    }

    pub fn reshape(self, shape: [usize; 3]) -> Self {
        let [columns, rows, count] = shape.map(|size| size as i64);
        op!(self, ggml_reshape_3d(self.operand(), columns, rows, count))
    }

    pub fn contiguous(self) -> Self {
        op!(self, ggml_cont(self.operand()))
    }

    /// Copies it only if it has gaps.
    pub fn packed(self) -> Self {
        // SAFETY: it only reads the description.
        if unsafe { sys::ggml_is_contiguous(self.operand()) } { self } else { self.contiguous() }
    }

    /// Copies it only if it starts where some of the back end's operations cannot read.
    pub(crate) fn aligned(self) -> Self {
        let is_aligned = self.description().view_offs.is_multiple_of(self.builder.target.view_alignment);
        if is_aligned { self } else { self.contiguous() }
    }

    pub(crate) fn copy_to(self, target: Self) -> Self {
        op!(self, ggml_cpy(self.operand(), self.beside(target)))
    }

    pub fn concat(self, other: Self, axis: usize) -> Self {
        op!(self, ggml_concat(self.operand(), self.beside(other), axis as i32))
    }

    /// The columns of each row's `count` largest values, largest first.
    pub fn top_k(self, count: usize) -> Indices<'g> {
        let by_ggml = || op!(self, ggml_argsort_top_k(self.operand(), count as i32));
        Indices { node: own_kernels::top_k(self, count).unwrap_or_else(by_ggml), bound: self.shape()[0] }
    }

    /// The same in any order, which is faster for long rows.
    pub fn largest(self, count: usize) -> Indices<'g> {
        let [bound, rows, _] = self.shape();
        let node = match count {
            1 => op!(self, ggml_argmax(self.operand())).reshape([1, rows, 1]),
            _ => op!(self, ggml_top_k(self.operand(), count as i32)),
        };
        Indices { node, bound }
    }

    /// The values of each row of `[columns, rows]` at that row's `[count, rows]` columns, as `[1, count, rows]`.
    pub fn gather(self, columns: Indices<'g>) -> Self {
        let [width, rows, _] = self.shape();
        assert!(columns.bound <= width, "indices may name an absent column");
        self.reshape([1, width, rows]).rows(columns.node)
    }

    pub fn rows(self, rows: Self) -> Self {
        op!(self, ggml_get_rows(self.operand(), self.beside(rows)))
    }

    /// Stores `values` at `rows`, and stands for the whole tensor after that.
    pub fn store_rows(self, rows: Self, values: Self) -> Self {
        op!(self, ggml_set_rows(self.operand(), self.beside(values), self.beside(rows)))
    }

    /// Multiplies each row by `matrix`. A stack that is not repacked has a matrix for each outermost index.
    pub fn project(self, matrix: &Tensor) -> Self {
        own_kernels::project(self, matrix, Pairing::None)
            .unwrap_or_else(|| op!(self, ggml_mul_mat(self.builder.keep(matrix), self.operand())).in_range_of(matrix))
    }

    /// `silu(gate) * up`, where those are the halves of what `project` gives, or with `pairs` `project_to_pairs`.
    /// `None` unless one kernel can do both.
    pub fn project_gated(self, matrices: &Tensor, pairs: Option<Pairs<'g>>) -> Option<Self> {
        own_kernels::project_gated(self, matrices, pairs)
    }

    /// Has a product summed in F32, where a GPU would choose F16.
    pub fn summed_in_f32(self) -> Self {
        // SAFETY: it only sets a parameter of the operation, and leaves alone any that has no such parameter.
        unsafe { sys::ggml_prec_set_acc(self.raw, sys::GGML_PREC_F32) };
        self
    }

    /// NVFP4's sums pass the range of F16, and not all such models bear inputs that are rounded to 4 bits.
    fn in_range_of(self, matrix: &Tensor) -> Self {
        if matrix.kind().0 == sys::GGML_TYPE_NVFP4 {
            // SAFETY: they only set parameters of the product just described.
            unsafe {
                sys::ggml_prec_set_acc(self.raw, sys::GGML_PREC_BF16);
                sys::ggml_prec_set_src(self.raw, sys::GGML_PREC_Q8, 1);
            }
        }
        self
    }

    /// Multiplies each row by one of a stack of matrices, which must not be repacked.
    pub fn project_by(self, matrices: &Tensor, index: usize) -> Self {
        let matrix = self.builder.node(matrices).slice(2, index..index + 1);
        op!(self, ggml_mul_mat(matrix.raw, self.operand())).in_range_of(matrices)
    }

    /// Multiplies `[columns, 1 or chosen, tokens]` by the matrices that `[chosen, tokens]` indices name. On a
    /// CPU the input must have `chosen` rows.
    pub fn project_experts(self, matrices: &Tensor, experts: Indices<'g>) -> Self {
        let stack = self.builder.wrap(self.builder.keep(matrices));
        assert!(experts.bound <= stack.shape()[2], "indices may name an absent expert");
        own_kernels::project(self, matrices, Pairing::ByRow(experts)).unwrap_or_else(|| {
            op!(self, ggml_mul_mat_id(stack.raw, self.operand(), self.beside(experts.node))).in_range_of(matrices)
        })
    }

    /// Multiplies `[columns, tokens]` by matrices that take pairs, and gives `[rows, 1, pairs]`.
    pub fn project_to_pairs(self, matrices: &Tensor, pairs: Pairs<'g>) -> Self {
        own_kernels::project(self, matrices, Pairing::Spread(pairs)).expect("the matrices take pairs")
    }

    /// Multiplies `[columns, 1, pairs]` by matrices that take pairs, and gives each token's sum as `[rows, tokens]`.
    /// `weights` is `[1, 1, pairs]`.
    pub fn project_from_pairs(self, matrices: &Tensor, pairs: Pairs<'g>, weights: Self) -> Self {
        own_kernels::project(self, matrices, Pairing::Sum(pairs, weights)).expect("the matrices take pairs")
    }

    /// Adds to `[columns, chosen, tokens]` those of `[columns, 1, experts]` that `[chosen, tokens]` indices name.
    pub fn add_expert_biases(self, biases: &Tensor, experts: Indices<'g>) -> Self {
        let [columns, _, count] = biases.shape();
        assert!(experts.bound <= count, "indices may name an absent expert");
        let biases = self.builder.node(&biases.part(biases.kind(), [columns, count, 1], 0));
        op!(self, ggml_add_id(self.operand(), biases.raw, self.beside(experts.node)))
    }

    /// Rotates `[size, heads, tokens]`. Each frequency is divided by its entry in `factors`.
    pub fn rope(self, positions: Self, factors: Option<Self>, rope: Rope) -> Self {
        self.rope_on_axes(positions, factors, rope, None)
    }

    /// With `axes`, the positions are four lists. The first three take turns, for so many pairs of channels each.
    pub fn rope_on_axes(self, positions: Self, factors: Option<Self>, rope: Rope, axes: Option<[usize; 3]>) -> Self {
        let (Rope { size, base, position_scale, magnitude, .. }, width) = (rope, self.shape()[0]);
        // ggml would read a factor for every pair of channels, rotating or not.
        if factors.is_some() && size < width {
            let rotated = self.slice(0, 0..size).rope_on_axes(positions, factors, rope, axes);
            return rotated.concat(self.slice(0, size..width), 0);
        }
        let mode = if rope.interleaved { sys::LLAMA_ROPE_TYPE_NORM } else { sys::LLAMA_ROPE_TYPE_NEOX };
        let (values, positions, size) = (self.operand(), self.beside(positions), size as i32);
        let factors = factors.map_or(null_mut(), |factors| self.beside(factors));
        if let Some([time, rows, columns]) = axes {
            let (mut sections, mode) =
                ([time, rows, columns, 0].map(|pairs| pairs as i32), sys::LLAMA_ROPE_TYPE_IMROPE);
            let (sections, scale) = (sections.as_mut_ptr(), position_scale);
            return op!(
                self,
                ggml_rope_multi(
                    values, positions, factors, size, sections, mode, 0, base, scale, 0.0, magnitude, 32.0, 1.0
                )
            );
        }
        op!(
            self,
            ggml_rope_ext(values, positions, factors, size, mode, 0, base, position_scale, 0.0, magnitude, 32.0, 1.0)
        )
    }
}
