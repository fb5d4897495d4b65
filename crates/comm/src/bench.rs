//! Timing a group's collectives, dispatches and combines, beside a plain copy of as many bytes.

use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};
use crate::error::in_range;
use crate::{Error, Group, MAX_MESSAGE_BYTES};

const MAX_REPEATS: usize = 5000;
const MIN_REPEATS: usize = 5;

/// The low-latency layout has room for every token at every expert, which only small batches can afford.
const MAX_LOW_LATENCY_TOKENS: usize = 256;

/// What to measure. The default is the shape of DeepSeek-V3.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The sizes of each rank's input to a collective.
    pub collective_bytes: Vec<usize>,
    /// The tokens of each rank in a dispatch. They are BF16.
    pub tokens: Vec<usize>,
    pub hidden: usize,
    pub experts: usize,
    pub top_k: usize,
    /// About how long to repeat each operation.
    pub time_per_row: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            collective_bytes: vec![4 << 10, 256 << 10, 16 << 20],
            tokens: vec![1, 128, 4096],
            hidden: 7168,
            experts: 256,
            top_k: 8,
            time_per_row: Duration::from_millis(300),
        }
    }
}

/// One operation at one size. Every rank gets the same rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub operation: String,
    /// The tokens of each rank, for a dispatch and combine.
    pub tokens: Option<usize>,
    /// A collective's input, or the rows that a dispatch writes and its combine reads. The most of any rank.
    pub bytes: usize,
    /// The median of the slowest rank.
    pub microseconds: f64,
    pub gigabytes_per_second: f64,
    /// The speed of copying `bytes` within a rank, while all ranks do so.
    pub memcpy_gigabytes_per_second: f64,
}

/// Measures the group. Every rank calls it with the same settings.
pub fn run(group: &mut Group, settings: &Settings) -> Result<Vec<Row>, Error> {
    let mut bench = Bench { group, settings, rows: Vec::new() };
    bench.record("barrier", None, 0, |group| group.all().barrier())?;
    settings.collective_bytes.iter().try_for_each(|&bytes| bench.collectives(bytes))?;
    for &tokens in &settings.tokens {
        bench.experts("dispatch+combine", tokens, Layout::Tokens)?;
        if tokens <= MAX_LOW_LATENCY_TOKENS {
            bench.experts("low-latency dispatch+combine", tokens, Layout::Slots { max_tokens: tokens })?;
        }
    }
    Ok(bench.rows)
}

struct Bench<'a> {
    group: &'a mut Group,
    settings: &'a Settings,
    rows: Vec<Row>,
}

impl Bench<'_> {
    fn collectives(&mut self, bytes: usize) -> Result<(), Error> {
        in_range("the size of a collective", bytes, 0, MAX_MESSAGE_BYTES)?;
        let mut values = vec![0.0; bytes / size_of::<f32>()];
        self.record("all-reduce", None, bytes, |group| group.all().all_reduce(&mut values))?;
        let (input, size) = (vec![1; bytes], self.group.size());
        self.record("all-gather", None, bytes, |group| group.all().all_gather(&input).map(drop))?;
        let parts: Vec<_> = (0..size).map(|rank| &input[bytes * rank / size..bytes * (rank + 1) / size]).collect();
        self.record("all-to-all", None, bytes, |group| group.all().all_to_all(&parts).map(drop))
    }

    fn experts(&mut self, operation: &str, tokens: usize, layout: Layout) -> Result<(), Error> {
        let Settings { hidden, experts, top_k, .. } = *self.settings;
        let placement = Placement::even(experts, self.group.size())?;
        in_range("top-k", top_k, 1, experts)?;
        in_range("the number of tokens", tokens, 1, ep::MAX_PAIRS / top_k)?;
        in_range("the hidden size", hidden, 1, MAX_MESSAGE_BYTES / 2 / tokens)?;
        let chosen = choose(tokens, top_k, experts, self.group.rank());
        let weights = vec![1.0 / top_k as f32; chosen.len()];
        let routing = Routing { placement: &placement, experts: &chosen, weights: Some(&weights), top_k, layout };
        let applied = if layout == Layout::Tokens { Weights::None } else { Weights::Given(&weights) };
        let sum = Sum { weights: applied, ..Sum::new(Element::Bf16, hidden) };

        let row_bytes = hidden * sum.element.bytes();
        let (input, mut output) = (vec![0x3f; tokens * row_bytes], vec![0; tokens * row_bytes]);
        let mut first = ep::dispatch(self.group, &routing, Rows::plain(&input, row_bytes))?;
        let mut received = vec![0; first.handle(self.group)?.rows() * row_bytes];
        let handle = first.receive(self.group, RowsMut::plain(&mut received))?;
        self.record(operation, Some(tokens), 2 * handle.filled_rows() * row_bytes, |group| {
            let dispatch = ep::dispatch(group, &routing, Rows::plain(&input, row_bytes))?;
            let handle = dispatch.receive(group, RowsMut::plain(&mut received))?;
            ep::combine(group, &handle, sum, &received)?.receive(group, &[], &mut output)
        })
    }

    fn record(
        &mut self,
        operation: &str,
        tokens: Option<usize>,
        bytes: usize,
        work: impl FnMut(&mut Group) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let bytes = self.largest(bytes as u64)? as usize;
        let time = self.time(self.settings.time_per_row, work)?;
        let (source, mut target) = (vec![1_u8; bytes], vec![0; bytes]);
        let copy = self.time(self.settings.time_per_row / 4, |_| {
            black_box(&mut target).copy_from_slice(black_box(&source));
            Ok(())
        })?;
        let speed = |time: Duration| bytes as f64 / time.as_nanos().max(1) as f64;
        self.rows.push(Row {
            operation: operation.into(),
            tokens,
            bytes,
            microseconds: time.as_nanos() as f64 / 1e3,
            gigabytes_per_second: speed(time),
            memcpy_gigabytes_per_second: speed(copy),
        });
        Ok(())
    }

    /// The median time of the slowest rank. The first run touches the pages, and the second sets the repeats.
    fn time(
        &mut self,
        budget: Duration,
        mut work: impl FnMut(&mut Group) -> Result<(), Error>,
    ) -> Result<Duration, Error> {
        let mut timed = |group: &mut Group| {
            let start = Instant::now();
            work(group).map(|()| start.elapsed().as_nanos() as u64)
        };
        timed(self.group)?;
        self.group.all().barrier()?;
        let guess = timed(self.group)?;
        let repeats = budget.as_nanos() / u128::from(self.largest(guess)?.max(1));
        let repeats = repeats.clamp(MIN_REPEATS as u128, MAX_REPEATS as u128);
        let mut times = (0..repeats).map(|_| timed(self.group)).collect::<Result<Vec<_>, _>>()?;
        times.sort_unstable();
        self.largest(times[times.len() / 2]).map(Duration::from_nanos)
    }

    fn largest(&mut self, own: u64) -> Result<u64, Error> {
        let all = self.group.all().all_gather(&own.to_le_bytes())?;
        Ok(all.iter().filter_map(|bytes| bytes.first_chunk().copied()).map(u64::from_le_bytes).fold(own, u64::max))
    }
}

/// `top_k` different experts for each token, drawn evenly and the same in every run.
fn choose(tokens: usize, top_k: usize, experts: usize, seed: usize) -> Vec<u32> {
    let mut state = seed as u64;
    let mut deck: Vec<_> = (0..experts as u32).collect();
    let draw = |pair: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let slot = pair % top_k;
        deck.swap(slot, slot + (state >> 33) as usize % (experts - slot));
        deck[slot]
    };
    (0..tokens * top_k).map(draw).collect()
}
