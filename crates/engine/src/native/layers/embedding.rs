use crate::Error;
use crate::native::loader::Loader;
use pyrosome_checkpoint::Weight;
use pyrosome_ggml::{Tensor, Usage};
use std::ops::Range;

/// The token embedding, sharded by tokens. Rows are looked up outside the graph, so it needs no room on a GPU.
pub(in crate::native) struct Embedding {
    table: Option<Tensor>,
    tokens: Range<usize>,
    hidden: usize,
    scale: f32,
}

impl Embedding {
    /// `tied_head` is this rank's output head, if that is the same weight.
    pub fn load(loader: &mut Loader, tokens: Range<usize>, tied_head: Option<&Tensor>) -> Result<Self, Error> {
        let table = match tied_head {
            _ if tokens.is_empty() => None,
            Some(head) => Some(head.clone()),
            None => loader.placing(true, |loader| loader.load(Weight::Embedding, Usage::Plain))?,
        };
        Ok(Self { table, tokens, hidden: loader.config.hidden, scale: loader.config.embedding_scale })
    }

    /// Replaces `states` with a row per token. A token that another rank holds gets zeros.
    pub fn look_up(&self, tokens: impl Iterator<Item = u32>, states: &mut Vec<f32>) {
        let mut bytes = vec![0; self.table.as_ref().map_or(0, Tensor::row_bytes)];
        states.clear();
        for token in tokens.map(|token| token as usize) {
            let start = states.len();
            states.resize(start + self.hidden, 0.0);
            if let Some(table) = self.table.as_ref().filter(|_| self.tokens.contains(&token)) {
                table.read_row(token - self.tokens.start, &mut bytes);
                table.kind().decode(&bytes, &mut states[start..]);
                states[start..].iter_mut().for_each(|value| *value *= self.scale);
            }
        }
    }
}
