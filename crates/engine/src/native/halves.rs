//! Cuts a step in two, so that one half can compute while the other's sum travels. Every rank cuts alike.

use super::order::{Order, Placed, Seat, StateRun};
use crate::step::{Feed, Want};
use pyrosome_checkpoint::capacity::efficient_chunk;
use pyrosome_checkpoint::{Config, Table};

/// Halves that do what `order` does after its moves, if both would be efficient.
pub(super) fn of(order: &Order, config: &Config) -> Option<[Order; 2]> {
    let (tokens, least) = (order.tokens().count(), efficient_chunk(config));
    let middle = Some(tokens / 2).filter(|&middle| middle >= least)?;
    let (mut first, mut second) = (Vec::new(), Vec::new());
    for (row, placed) in order.rows() {
        let (length, before) = (placed.feed.tokens.len(), middle.saturating_sub(row));
        // The tokens of an image see each other, and those with outputs stay together.
        let at = if placed.feed.seen.is_empty() { before.min(length - placed.feed.outputs()) } else { 0 };
        if before >= length {
            first.push(placed.clone());
        } else if at == 0 {
            second.push(placed.clone());
        } else {
            let [early, late] = cut(placed, at, config);
            first.push(early);
            second.push(late);
        }
    }
    let halves = [first, second].map(|feeds| Order { moves: Vec::new(), feeds, predicts: order.predicts });
    (halves[0].tokens().count() >= least).then_some(halves)
}

fn cut(placed @ Placed { feed, .. }: &Placed, at: usize, config: &Config) -> [Placed; 2] {
    let (early, late) = feed.tokens.split_at(at);
    let (mut early_runs, mut late_runs, mut left) = (Vec::new(), Vec::new(), at);
    for run in placed.runs.iter().cloned() {
        let before = left.min(run.tokens);
        left -= before;
        if before == run.tokens {
            early_runs.push(run);
        } else if before == 0 {
            late_runs.push(run);
        } else {
            // The slot of the run's last state holds the one at the cut meanwhile.
            early_runs.push(StateRun { tokens: before, from: run.from, to: vec![run.to[0]] });
            late_runs.push(StateRun { tokens: run.tokens - before, from: run.to[0], ..run });
        }
    }
    let (reach, mut earlier) =
        (config.tables.iter().map(Table::earlier_tokens).max().unwrap_or(0), [&placed.earlier, early].concat());
    earlier.drain(..earlier.len().saturating_sub(reach));
    let early = Feed { shift: feed.shift, ..Feed::new(feed.sequence, feed.position, early.to_vec(), Want::Nothing) };
    let late = Feed { position: feed.position + at, tokens: late.to_vec(), ..feed.clone() };
    [
        Placed { runs: early_runs, earlier: placed.earlier.clone(), feed: early, ..*placed },
        Placed { runs: late_runs, earlier, seat: Seat { is_warm: true, ..placed.seat }, feed: late, ..*placed },
    ]
}
