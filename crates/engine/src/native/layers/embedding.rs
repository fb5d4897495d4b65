use crate::Error;
use crate::native::batch::{Batch, write};
use crate::native::loader::Loader;
use crate::native::order::Order;
use crate::native::pass::Pass;
use pyrosome_checkpoint::Weight;
use pyrosome_ggml::{Device, Field, Node, Tensor, Usage};
use std::ops::Range;

/// The token embedding, sharded by tokens. A token that another rank holds gets zeros.
///
/// The host looks rows up, so that it needs no room on a GPU, unless it lies there anyway as the head.
pub(in crate::native) struct Embedding {
    table: Option<Tensor>,
    is_on_gpu: bool,
    tokens: Range<usize>,
    scale: f32,
}

impl Embedding {
    /// `tied_head` is this rank's output head, if that is the same weight.
    pub fn load(loader: &mut Loader, tokens: Range<usize>, tied_head: Option<&Tensor>) -> Result<Self, Error> {
        let device = loader.device;
        let tied_head = tied_head.filter(|head| !device.is_gpu() || device.looks_up(head));
        let table = match tied_head {
            _ if tokens.is_empty() => None,
            Some(head) => Some(head.clone()),
            None => loader.placing(true, |loader| loader.load(Weight::Embedding, Usage::Plain))?,
        };
        Ok(Self {
            table,
            is_on_gpu: device.is_gpu() && tied_head.is_some(),
            tokens,
            scale: loader.config.embedding_scale,
        })
    }

    /// The rows of a step, if its graph looks them up.
    pub fn forward<'g>(&self, Pass { graph, batch, .. }: &Pass<'g>) -> Option<Node<'g>> {
        let table = graph.node(self.table.as_ref().filter(|_| self.is_on_gpu)?);
        Some(table.rows(graph.node(&batch.token_rows)) * graph.node(&batch.token_factors))
    }

    /// Writes the inputs of `forward`, or else the rows themselves into `states`.
    pub fn supply(&self, device: &Device, order: &Order, batch: &Batch, states: &Field) {
        let row = |token: u32| self.tokens.contains(&(token as usize)).then(|| token as usize - self.tokens.start);
        if self.is_on_gpu {
            write(device, &batch.token_rows, order.tokens().map(|token| row(token).unwrap_or(0) as i32), 0);
            return write(
                device,
                &batch.token_factors,
                order.tokens().map(|token| row(token).map_or(0.0, |_| self.scale)),
                0.0,
            );
        }
        let mut bytes = vec![0; self.table.as_ref().map_or(0, Tensor::row_bytes)];
        for (token, state) in order.tokens().zip(states.host::<f32>(device).chunks_exact_mut(states.shape()[0])) {
            let Some((table, row)) = self.table.as_ref().zip(row(token)) else {
                state.fill(0.0);
                continue;
            };
            table.read_row(row, &mut bytes);
            table.kind().decode(&bytes, state);
            state.iter_mut().for_each(|value| *value *= self.scale);
        }
    }
}
