//! The operations of recurrent layers. Each takes several sequences of equal length, one after another.

use crate::Node;
use crate::ops::op;
use llama_cpp_sys_2 as sys;

/// What the tokens bring to the gated delta rule. The first three are `[size, heads, tokens]`, and value heads take the
/// heads of the other two in turn. The last two are `[value heads, tokens]`.
#[derive(Clone, Copy)]
pub struct DeltaInputs<'g> {
    pub queries: Node<'g>,
    pub keys: Node<'g>,
    pub values: Node<'g>,
    /// The logarithm of what is left of a state.
    pub decays: Node<'g>,
    pub strengths: Node<'g>,
}

impl<'g> Node<'g> {
    /// `[channels, tokens]` after each sequence's `[earlier * channels]` last inputs, as `[earlier + tokens of one,
    /// channels, sequences]`.
    pub fn following(self, history: Self) -> Self {
        let ([channels, tokens, _], [values, sequences, _]) = (self.shape(), history.shape());
        let by_time = match tokens / sequences {
            1 => self.reshape([1, channels, sequences]),
            each => op!(self, ggml_transpose(self.reshape([channels, each, sequences]).raw)),
        };
        history.reshape([values / channels, channels, sequences]).concat(by_time, 0)
    }

    /// The SiLU of the convolution of what `following` gives with a `[length, channels]` kernel, as `[channels, tokens]`.
    pub fn convolve(self, kernel: Self) -> Self {
        let sums = op!(self, ggml_ssm_conv(self.operand(), self.beside(kernel)));
        let [channels, tokens, sequences] = sums.shape();
        op!(self, ggml_silu(sums.raw)).reshape([channels, tokens * sequences, 1])
    }

    /// Has each head of contiguous `[size, heads, rows]` so many times in a row.
    pub fn repeat_heads(self, times: usize) -> Self {
        let [size, heads, rows] = self.shape();
        let single = self.reshape([size, 1, heads * rows]);
        let [columns, copies, count] = [size, times, heads * rows].map(|size| size as i64);
        op!(self, ggml_repeat_4d(single.raw, columns, copies, count, 1)).reshape([size, heads * times, rows])
    }

    /// Views `[size, heads, rows]` as `[size, heads, rows of one, sequences]`.
    fn by_sequence(self, sequences: usize) -> Self {
        let node = self.aligned();
        let ([size, heads, rows], [_, head, row, _]) = (node.shape(), node.description().nb);
        let [size, heads, each, count] = [size, heads, rows / sequences, sequences].map(|size| size as i64);
        op!(self, ggml_view_4d(node.operand(), size, heads, each, count, head, row, row * each as usize, 0))
    }

    /// Runs the gated delta rule from `[size * size * heads, sequences]` states. Gives `[size * heads, tokens]`, and the
    /// states after each of the last `kept` tokens, the latest first.
    pub fn delta_rule(self, inputs: DeltaInputs<'g>, kept: usize) -> [Self; 2] {
        let DeltaInputs { queries, keys, values, decays, strengths } = inputs;
        let ([size, heads, tokens], [state_values, sequences, _]) = (values.shape(), self.shape());
        assert!(kept * sequences <= tokens && keys.shape() == queries.shape() && keys.shape()[0] == size);
        let [decays, strengths] = [decays, strengths].map(|rows| rows.reshape([1, heads, tokens]));
        let [queries, keys, values, decays, strengths] =
            [queries, keys, values, decays, strengths].map(|node| self.beside(node.by_sequence(sequences)));
        let states = self.reshape([size, size, heads * sequences]).by_sequence(sequences).raw;
        let all = op!(self, ggml_gated_delta_net(queries, keys, values, decays, strengths, states, kept as i64));
        let all_states = all.slice(1, tokens..all.shape()[1]).reshape([state_values, kept * sequences, 1]);
        [all.slice(1, 0..tokens), all_states]
    }
}
