//! The shape of a step, and the inputs that all layers of its graph share.

use super::GRANULE;
use super::order::{Order, Placed};
use crate::Error;
use crate::step::Want;
use pyrosome_ggml::{Device, Kind, Tensor};

const F16_MINUS_INFINITY: u16 = 0xFC00;

/// All that a graph depends on for one sequence. Steps with equal spans share a graph.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    pub tokens: usize,
    /// The cache slots that it attends over.
    pub offset: usize,
    pub window: usize,
    pub wanted: bool,
}

impl Span {
    pub fn of(Placed { offset, feed }: &Placed) -> Self {
        let tokens = feed.tokens.len();
        let window = (feed.position + tokens).next_multiple_of(GRANULE);
        Self { tokens, offset: *offset, window, wanted: feed.want != Want::Nothing }
    }
}

pub(super) struct Batch {
    pub spans: Vec<Span>,
    pub positions: Tensor,
    /// The cache slot of each token.
    pub slots: Tensor,
    /// One `[window, tokens]` mask per span.
    pub masks: Vec<Tensor>,
    /// The last token of each wanted span, or just the first token if there is none.
    pub wanted_rows: Tensor,
}

impl Batch {
    pub fn new(device: &Device, spans: Vec<Span>) -> Result<Self, Error> {
        let (mut tokens, mut rows) = (0, Vec::new());
        for span in &spans {
            tokens += span.tokens;
            rows.extend(span.wanted.then_some(tokens as i32 - 1));
        }
        rows.resize(rows.len().max(1), 0);
        let wanted_rows = device.tensor(Kind::I32, [rows.len(), 1, 1])?;
        wanted_rows.write(0, bytemuck::cast_slice(&rows));
        let mask = |span: &Span| device.tensor(Kind::F16, [span.window, span.tokens, 1]);
        Ok(Self {
            positions: device.tensor(Kind::I32, [tokens, 1, 1])?,
            slots: device.tensor(Kind::I32, [tokens, 1, 1])?,
            masks: spans.iter().map(mask).collect::<Result<_, _>>()?,
            wanted_rows,
            spans,
        })
    }

    pub fn tokens(&self) -> usize {
        self.spans.iter().map(|span| span.tokens).sum()
    }

    pub fn wanted(&self) -> usize {
        self.spans.iter().filter(|span| span.wanted).count()
    }

    /// Writes the positions, slots and causal masks of an order with these spans.
    pub fn fill(&self, order: &Order) {
        let (mut positions, mut slots, mut row) = (Vec::new(), Vec::new(), Vec::new());
        for ((Placed { offset, feed }, span), mask) in order.feeds.iter().zip(&self.spans).zip(&self.masks) {
            row.clear();
            row.resize(feed.position, 0);
            row.resize(span.window, F16_MINUS_INFINITY);
            for (index, position) in (feed.position..).take(span.tokens).enumerate() {
                positions.push(position as i32);
                slots.push((offset + position) as i32);
                row[position] = 0;
                mask.write(index * mask.row_bytes(), bytemuck::cast_slice(&row));
            }
        }
        self.positions.write(0, bytemuck::cast_slice(&positions));
        self.slots.write(0, bytemuck::cast_slice(&slots));
    }
}
