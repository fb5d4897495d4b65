//! Attention over an F16 cache, in blocks of positions: one kernel for a few tokens, and one for many.

mod pairs;
mod tiles;

use super::{Operand, custom, is_usable};
use crate::context::RawTensor;
use crate::{Kind, Node};
use std::arch::x86_64::*;
use std::ffi::c_void;

/// From here on tiles are three quarters full, and so faster than pairs.
const MANY_TOKENS: usize = 64;
const LANES: usize = 8;
/// The positions whose softmax is taken together, and the channels of values that are summed together.
const BLOCK: usize = 4 * LANES;
const MASKED: [u16; BLOCK] = [0xFC00; BLOCK];

/// As `Node::attend`. `None` where ggml's kernel must serve.
pub(crate) fn attend<'g>(operands: [Node<'g>; 4], sinks: Option<Node<'g>>, scale: f32) -> Option<Node<'g>> {
    let [[size, tokens, heads], [key_size, window, kv_heads], [value_size, ..], _] = operands.map(Node::shape);
    let suits = is_usable()
        && operands[0].builder.is_in_ram()
        && operands.map(Node::kind) == [Kind::F32, Kind::F16, Kind::F16, Kind::F16]
        && operands[2].shape()[1..] == [window, kv_heads]
        && operands[3].shape() == [window, tokens, 1]
        && sinks.is_none_or(|sinks| sinks.kind() == Kind::F32 && sinks.shape() == [heads, 1, 1])
        && size == key_size
        && [(size, LANES), (value_size, BLOCK), (window, BLOCK), (heads, kv_heads)].iter().all(|(a, b)| a % b == 0);
    let operands: Vec<_> = operands.into_iter().chain(sinks).collect();
    let kernel = if tokens < MANY_TOKENS { pairs::kernel } else { tiles::kernel };
    // SAFETY: every type and shape that the kernels count on has just been checked.
    suits
        .then(|| unsafe { custom(kernel, scale.to_bits() as usize, Kind::F32, [value_size, heads, tokens], &operands) })
}

/// The operation as a kernel sees it.
struct Attention {
    queries: Operand,
    keys: Operand,
    values: Operand,
    mask: Operand,
    sinks: Option<Operand>,
    result: Operand,
    scale: f32,
}

/// One head of one token, with its softmax so far.
#[derive(Clone, Copy)]
struct Query {
    channels: *const f32,
    mask: *const [u16; BLOCK],
    output: *mut f32,
    best: f32,
    total: f32,
}

impl Attention {
    /// `result` must be a live operation that `attend` has made, and `word` its word.
    unsafe fn new(result: RawTensor, word: *mut c_void) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        let ([queries, keys, values, mask, sinks], result) =
            unsafe { ([0, 1, 2, 3, 4].map(|at| Operand::of(result, at)), Operand::new(result)) };
        let scale = f32::from_bits(word.addr() as u32);
        Some(Self { queries: queries?, keys: keys?, values: values?, mask: mask?, sinks, result, scale })
    }

    fn kv_heads(&self) -> usize {
        self.keys.shape[2]
    }

    fn blocks(&self) -> usize {
        self.keys.shape[1] / BLOCK
    }

    fn queries_per_kv_head(&self) -> usize {
        self.queries.shape[2] / self.kv_heads() * self.queries.shape[1]
    }

    /// A KV head's queries go by token, so that neighbours see nearly the same positions. Past the end, the last one
    /// repeats.
    fn query(&self, kv_head: usize, index: usize) -> Query {
        assert!(kv_head < self.kv_heads());
        let (group, index) = (self.queries.shape[2] / self.kv_heads(), index.min(self.queries_per_kv_head() - 1));
        let (head, token) = (kv_head * group + index % group, index / group);
        // SAFETY: each head has a sink, if any has.
        let sink = self.sinks.map(|sinks| unsafe { *sinks.row::<f32>(0, 0).add(head) });
        let (best, total) = sink.map_or((f32::MIN, 0.0), |sink| (sink, 1.0));
        let (channels, output) = (self.queries.row(token, head), self.result.row(head, token));
        Query { channels, mask: self.mask.row(token, 0), output, best, total }
    }
}

/// What turns a query's weighted sum into its output. One that has seen nothing gives zeros.
fn normalizer(total: f32) -> f32 {
    if total == 0.0 { 0.0 } else { total.recip() }
}

/// `halves` must point to a vector's worth.
#[target_feature(enable = "avx2,f16c")]
#[inline]
unsafe fn widen(halves: *const u16) -> __m256 {
    // SAFETY: the caller vouches for it.
    _mm256_cvtph_ps(unsafe { _mm_loadu_si128(halves.cast()) })
}

/// For exponents up to zero. Results too small to matter are zero, since subnormal numbers are slow.
#[target_feature(enable = "avx2,fma")]
#[inline]
fn exp(exponents: __m256) -> __m256 {
    use std::f32::consts::{LN_2, LOG2_E};
    let twos = _mm256_cvtps_epi32(_mm256_mul_ps(exponents, _mm256_set1_ps(LOG2_E)));
    let rest = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(twos), _mm256_set1_ps(LN_2), exponents);
    let terms = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0].into_iter();
    let series = terms.fold(_mm256_set1_ps(1.0 / 720.0), |sum, term| _mm256_fmadd_ps(sum, rest, _mm256_set1_ps(term)));
    let power = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(twos, _mm256_set1_epi32(127))));
    _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(exponents, _mm256_set1_ps(-60.0)), _mm256_mul_ps(series, power))
}
