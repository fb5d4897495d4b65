//! The shape of a step, and the inputs that all layers of its graph share.

use super::GRANULE;
use super::order::{Order, Placed};
use crate::Error;
use crate::step::Want;
use pyrosome_checkpoint::Config;
use pyrosome_ggml::{Device, Kind, Tensor};
use std::collections::BTreeSet;
use std::ops::Range;

const F16_MINUS_INFINITY: u16 = 0xFC00;
const WRITE_BYTES: usize = 256 << 10;

/// All that a graph depends on for one sequence. Steps with equal spans share a graph.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    pub tokens: usize,
    /// The cache slots that it attends over.
    pub offset: usize,
    pub window: usize,
    /// So many of the first have left the reach of layers with a sliding window.
    pub passed: usize,
    /// So many of its last tokens have an output.
    pub wanted: usize,
}

impl Span {
    pub fn of(Placed { offset, feed }: &Placed, config: &Config) -> Self {
        let tokens = feed.tokens.len();
        let window = (feed.position + tokens).next_multiple_of(GRANULE);
        let first = config.window.as_ref().map_or(0, |sliding| (feed.position + 1).saturating_sub(sliding.tokens));
        let wanted = if feed.want == Want::Nothing { 0 } else { feed.outputs() };
        Self { tokens, offset: *offset, window, passed: first / GRANULE * GRANULE, wanted }
    }

    /// The positions that a layer reads, given its sliding window.
    pub fn attended(&self, sliding: Option<usize>) -> Range<usize> {
        sliding.map_or(0, |_| self.passed)..self.window
    }
}

/// For the layers with this sliding window: one `[attended positions, tokens]` mask per span.
struct Masks {
    sliding: Option<usize>,
    by_span: Vec<Tensor>,
}

pub(super) struct Batch {
    pub spans: Vec<Span>,
    pub positions: Tensor,
    /// The cache slot of each token.
    pub slots: Tensor,
    masks: Vec<Masks>,
    /// The wanted tokens, or just the first token if there is none.
    pub wanted_rows: Tensor,
}

impl Batch {
    pub fn new(device: &Device, spans: Vec<Span>, config: &Config) -> Result<Self, Error> {
        let (mut tokens, mut rows) = (0, Vec::new());
        for span in &spans {
            tokens += span.tokens;
            rows.extend((tokens - span.wanted..tokens).map(|row| row as i32));
        }
        rows.resize(rows.len().max(1), 0);
        let wanted_rows = device.tensor(Kind::I32, [rows.len(), 1, 1])?;
        wanted_rows.write(0, bytemuck::cast_slice(&rows));
        let windows: BTreeSet<_> = (0..config.layers).map(|layer| config.window_at(layer)).collect();
        let masks = |sliding| {
            let mask = |span: &Span| device.tensor(Kind::F16, [span.attended(sliding).len(), span.tokens, 1]);
            spans.iter().map(mask).collect::<Result<_, _>>().map(|by_span| Masks { sliding, by_span })
        };
        Ok(Self {
            positions: device.tensor(Kind::I32, [tokens, 1, 1])?,
            slots: device.tensor(Kind::I32, [tokens, 1, 1])?,
            masks: windows.into_iter().map(masks).collect::<Result<_, _>>()?,
            wanted_rows,
            spans,
        })
    }

    pub fn tokens(&self) -> usize {
        self.spans.iter().map(|span| span.tokens).sum()
    }

    pub fn wanted(&self) -> usize {
        self.spans.iter().map(|span| span.wanted).sum()
    }

    /// By span, for a layer with this sliding window.
    pub fn masks(&self, sliding: Option<usize>) -> &[Tensor] {
        &self.masks.iter().find(|masks| masks.sliding == sliding).expect("every layer's window has masks").by_span
    }

    /// Writes the positions, slots and causal masks of an order with these spans.
    pub fn fill(&self, order: &Order) {
        let (mut positions, mut slots) = (Vec::new(), Vec::new());
        for Placed { offset, feed } in &order.feeds {
            for position in (feed.position..).take(feed.tokens.len()) {
                positions.push(position as i32);
                slots.push((offset + position) as i32);
            }
        }
        self.positions.write(0, bytemuck::cast_slice(&positions));
        self.slots.write(0, bytemuck::cast_slice(&slots));
        for Masks { sliding, by_span } in &self.masks {
            for ((placed, span), mask) in order.feeds.iter().zip(&self.spans).zip(by_span) {
                fill_mask(mask, span, placed.feed.position, *sliding);
            }
        }
    }
}

fn fill_mask(mask: &Tensor, span: &Span, first_position: usize, sliding: Option<usize>) {
    let attended = span.attended(sliding);
    // A write to a GPU costs a round trip, so rows go together.
    let rows_per_write = (WRITE_BYTES / mask.row_bytes()).max(1);
    let mut rows: Vec<u16> = Vec::new();
    for first_row in (0..span.tokens).step_by(rows_per_write) {
        rows.clear();
        for row in (first_row..span.tokens).take(rows_per_write) {
            let (start, seen) = (rows.len(), first_position + row + 1 - attended.start);
            rows.resize(start + sliding.map_or(0, |tokens| seen.saturating_sub(tokens)), F16_MINUS_INFINITY);
            rows.resize(start + seen, 0);
            rows.resize(start + attended.len(), F16_MINUS_INFINITY);
        }
        mask.write(first_row * mask.row_bytes(), bytemuck::cast_slice(&rows));
    }
}
