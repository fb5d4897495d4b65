//! Which sets of machines are worth weighing, and in which shapes.

use crate::Split;
use crate::cluster::Cluster;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// Up to this many machines, every subset is weighed.
const EXHAUSTIVE: usize = 8;
/// Beyond that, sets grow from single machines, and only this many grow past `SMALL_SET`.
const LARGE_SEEDS: usize = 4;
const SMALL_SET: usize = 4;
const LARGER_SETS: [usize; 10] = [5, 6, 7, 8, 12, 16, 24, 32, 48, 64];
const GROUP_WIDTHS: [usize; 6] = [2, 3, 4, 8, 16, 32];
/// How many classes of link, fastest first, are tried as the bound of a tensor group.
const GROUP_DISTANCES: usize = 3;

/// Devices in rank order, cut into stages.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrangement {
    pub members: Vec<usize>,
    pub widths: Vec<usize>,
    /// Whether the fastest stages take all the layers that they can hold, and not a share by speed.
    pub fastest_first: bool,
    /// Whether its one stage divides only the experts.
    pub by_experts: bool,
    /// The pairs of ranks that carry tensors, unless all do.
    pub neighbours: Option<Vec<[usize; 2]>>,
}

/// Adds to `seed`, one at a time, the machine of `pool` that `key` puts first among those linked to all so far.
/// `key` is given the machine and its greatest distance from them.
fn grow<K: Ord>(
    cluster: &Cluster,
    pool: &[usize],
    seed: usize,
    most: usize,
    key: impl Fn(usize, usize) -> Option<K>,
) -> Vec<usize> {
    let mut candidates: Vec<(usize, usize)> = pool.iter().map(|&machine| (machine, 0)).collect();
    let (mut grown, mut newest) = (vec![seed], seed);
    while grown.len() < most {
        candidates.retain_mut(|(machine, farthest)| {
            cluster.distance(newest, *machine).inspect(|&distance| *farthest = distance.max(*farthest)).is_some()
        });
        let keyed = candidates.iter().filter_map(|&(machine, farthest)| Some((key(machine, farthest)?, machine)));
        let Some((_, next)) = keyed.min_by(|a, b| a.0.cmp(&b.0)) else { break };
        grown.push(next);
        newest = next;
    }
    grown
}

/// Sets of `counts` machines, each in the order of `pool`. Some may lack links, so that their refusal is explained.
pub(crate) fn subsets(
    cluster: &Cluster,
    pool: &[usize],
    counts: RangeInclusive<usize>,
    might_hold: impl Fn(&[usize]) -> bool,
) -> BTreeSet<Vec<usize>> {
    if pool.len() <= EXHAUSTIVE {
        let subset =
            |bits: u32| (0..pool.len()).filter(|index| bits >> index & 1 == 1).map(|index| pool[index]).collect();
        return (1u32..1 << pool.len())
            .filter(|bits| counts.contains(&(bits.count_ones() as usize)))
            .map(subset)
            .collect();
    }
    // Positive floats sort as their bits do.
    let speed = |machine: usize| Reverse(cluster.best_rate(machine).to_bits());
    let memory = |machine: usize| Reverse(cluster.all_memory(machine));
    let (least, most) = (*counts.start(), *counts.end());
    let mut fastest = pool.to_vec();
    fastest.sort_by_key(|&machine| speed(machine));
    let mut roomiest = pool.to_vec();
    roomiest.sort_by_key(|&machine| memory(machine));

    let mut orders = vec![
        grow(cluster, pool, fastest[0], most, |machine, distance| Some((speed(machine), distance))),
        grow(cluster, pool, roomiest[0], most, |machine, _| Some(memory(machine))),
        fastest[..most].to_vec(),
    ];
    let (mut covered, mut large) = (BTreeSet::new(), 0);
    for &seed in &fastest {
        let is_large = large < LARGE_SEEDS && !covered.contains(&seed);
        let length = if is_large || least == most { most } else { most.min(SMALL_SET) };
        let order = grow(cluster, pool, seed, length, |machine, distance| Some((distance, speed(machine))));
        if is_large
            || (order.len() == length && length <= SMALL_SET)
            || orders.iter().all(|order| cluster.unlinked(order).is_some() || order.len() < least)
        {
            covered.extend(order.iter().copied().take(if is_large { EXHAUSTIVE } else { 0 }));
            large += usize::from(is_large);
            orders.push(order);
        }
    }

    let mut subsets = BTreeSet::new();
    for order in orders {
        let enough = (1..=order.len()).find(|&count| might_hold(&order[..count])).unwrap_or(order.len());
        let tried = (1..=SMALL_SET).chain(LARGER_SETS).chain([enough, enough + 1, enough + 2, order.len()]);
        // Sets that are plainly too small need no explaining, except single machines.
        for count in tried
            .filter(|&count| counts.contains(&count) && count <= order.len() && (count >= enough || count == least))
        {
            subsets.insert(pool.iter().copied().filter(|machine| order[..count].contains(machine)).collect());
        }
    }
    subsets.extend(pool.iter().filter(|_| least == 1).map(|&machine| vec![machine]));
    subsets
}

/// Cuts linked machines into groups of up to `width` that lie within `reach` of each other.
fn groups(cluster: &Cluster, members: &[usize], width: usize, reach: usize) -> Vec<Vec<usize>> {
    let (mut left, mut groups) = (members.to_vec(), Vec::new());
    while let Some(&seed) = left.first() {
        let group = grow(cluster, &left, seed, width, |_, distance| (distance <= reach).then_some(distance));
        groups.push(left.extract_if(.., |machine| group.contains(machine)).collect());
    }
    groups
}

/// The shapes that `split` allows on machines that are all linked.
pub(crate) fn arrangements(
    cluster: &Cluster,
    members: &[usize],
    split: Split,
    has_experts: bool,
) -> BTreeSet<Arrangement> {
    let (tensor, pipeline) = (vec![members.to_vec()], members.iter().map(|&member| vec![member]).collect());
    let shapes: Vec<Vec<Vec<usize>>> = match split {
        Split::Tensor => vec![tensor],
        Split::Pipeline => vec![pipeline],
        Split::Expert => Vec::new(),
        Split::Auto => {
            let pairs = members.iter().flat_map(|&a| members.iter().filter_map(move |&b| cluster.distance(a, b)));
            let reaches = pairs.collect::<BTreeSet<_>>().into_iter().take(GROUP_DISTANCES);
            let islands = reaches.map(|reach| groups(cluster, members, members.len(), reach));
            let widths = GROUP_WIDTHS.into_iter().filter(|&width| width < members.len());
            let even = widths.map(|width| groups(cluster, members, width, usize::MAX));
            [tensor, pipeline].into_iter().chain(islands).chain(even).collect()
        }
    };
    // Whoever asks for a pipeline wants the layers spread. Otherwise one stream is fastest on the fastest stages.
    let arrange = |stages: Vec<Vec<usize>>| Arrangement {
        widths: stages.iter().map(Vec::len).collect(),
        members: stages.concat(),
        fastest_first: split == Split::Auto,
        by_experts: false,
        neighbours: None,
    };
    let offers_experts = split == Split::Expert || (split == Split::Auto && has_experts && members.len() > 1);
    let by_experts = offers_experts.then(|| Arrangement { by_experts: true, ..arrange(vec![members.to_vec()]) });
    shapes.into_iter().map(arrange).chain(by_experts).collect()
}
