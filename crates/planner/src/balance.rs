//! Deals layers to stages and shares to ranks: by weight, as far as each rank's memory allows.

use pyrosome_checkpoint::{Layout, Stage};

/// Shares are whole numbers that add up to about this.
const SHARE_TOTAL: f64 = 10_000.0;

/// The bytes to deal out, cache included.
pub(crate) struct Load {
    pub layers: usize,
    pub layer_bytes: f64,
    /// What each stage holds besides its layers.
    pub table_bytes: Vec<f64>,
}

/// One rank's claim.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub weight: f64,
    /// The most bytes of the load that it can hold.
    pub room: f64,
}

/// A layout whose stages have `widths` ranks, and about how many bytes of the load each rank gets.
///
/// With `fastest_first`, the heaviest stages are filled before the others get more than a layer. Where the load
/// cannot fit, the excess is spread by room.
pub(crate) fn balance(load: &Load, widths: &[usize], claims: &[Claim], fastest_first: bool) -> (Layout, Vec<f64>) {
    let mut rest = claims;
    let teams: Vec<&[Claim]> = widths.iter().filter_map(|&width| rest.split_off(..width)).collect();
    let together = |team: &&[Claim]| Claim {
        weight: team.iter().map(|claim| claim.weight).sum(),
        room: team.iter().map(|claim| claim.room).sum(),
    };
    let counts = layer_counts(load, &teams.iter().map(together).collect::<Vec<_>>(), fastest_first);

    let (mut stages, mut dealt, mut start) = (Vec::new(), Vec::new(), 0);
    for ((team, count), tables) in teams.iter().zip(counts).zip(&load.table_bytes) {
        let bytes = count as f64 * load.layer_bytes + tables;
        let fractions = fractions(team, bytes);
        let mut shares: Vec<u64> = fractions.iter().map(|part| (part * SHARE_TOTAL).round().max(1.0) as u64).collect();
        if shares.iter().all(|&share| share == shares[0]) {
            shares.fill(1);
        }
        dealt.extend(fractions.iter().map(|part| part * bytes));
        stages.push(Stage { layers: start..start + count, shares });
        start += count;
    }
    (Layout::new(stages), dealt)
}

fn layer_counts(load: &Load, stages: &[Claim], fastest_first: bool) -> Vec<usize> {
    let mut counts = vec![0; stages.len()];
    for _ in 0..load.layers {
        let reluctance = |stage: usize| {
            let (Claim { weight, room }, count) = (stages[stage], (counts[stage] + 1) as f64);
            let fullness = (count * load.layer_bytes + load.table_bytes[stage]) / room;
            if fullness > 1.0 {
                (2, fullness, 0.0)
            } else {
                (usize::from(counts[stage] > 0), if fastest_first { -weight } else { 0.0 }, count / weight)
            }
        };
        let next =
            (1..stages.len()).fold(0, |best, stage| if reluctance(stage) < reluctance(best) { stage } else { best });
        counts[next] += 1;
    }
    counts
}

/// Each rank's part of `bytes`. What a full rank cannot take goes to the others.
fn fractions(team: &[Claim], bytes: f64) -> Vec<f64> {
    let (bytes, room) = (bytes.max(1.0), team.iter().map(|claim| claim.room).sum::<f64>());
    if room <= bytes {
        return team.iter().map(|claim| claim.room / room).collect();
    }
    let mut tightest_first = team.to_vec();
    tightest_first.sort_by(|a, b| (a.room / a.weight).total_cmp(&(b.room / b.weight)));
    let (mut left, mut per_weight) = (bytes, 0.0);
    for (index, claim) in tightest_first.iter().enumerate() {
        per_weight = left / tightest_first[index..].iter().map(|claim| claim.weight).sum::<f64>();
        if claim.weight * per_weight <= claim.room {
            break;
        }
        left -= claim.room;
    }
    team.iter().map(|claim| claim.room.min(claim.weight * per_weight) / bytes).collect()
}
