//! Which of the sequences that decode share an attention operation: those that lie at equal distances in the cache.
//!
//! A group reads as much of every cell as its longest member needs, and may span cells that take no part. That padding
//! never doubles what is read, and is accepted only where it costs less than the launches that it spares.

use pyrosome_ggml::Cells;
use std::ops::Range;

/// One more attention operation is taken to cost a GPU as much as reading this many slots: an estimate.
pub(super) const LAUNCH_SLOTS: usize = 8192;

/// The slots that one sequence reads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    pub offset: usize,
    pub length: usize,
}

#[derive(Debug)]
pub(super) struct Group {
    pub cells: Cells,
    /// Indices of reaches.
    pub members: Vec<usize>,
}

pub(super) fn cost(cells: &Cells) -> usize {
    LAUNCH_SLOTS + cells.count * cells.length
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Group {
    /// Its cells if it also had `next`, which lies behind its members.
    fn with(&self, next: Reach) -> Option<Cells> {
        let Cells { offset, length, stride, count } = self.cells;
        let distance = next.offset - offset;
        let (stride, length) = (if count == 1 { distance } else { gcd(stride, distance) }, length.max(next.length));
        let cells = (length <= stride).then(|| Cells { offset, length, stride, count: distance / stride + 1 });
        cells.filter(|cells| cells.count > count)
    }
}

/// Groups sequences as they lie in a cache of `slots`, in order of offset. None reads more than `most` slots.
pub(super) fn find(reaches: &[Reach], slots: usize, most: usize) -> Vec<Group> {
    let mut order: Vec<usize> = (0..reaches.len()).collect();
    order.sort_by_key(|&index| reaches[index].offset);
    let (mut groups, mut needed): (Vec<Group>, _) = (Vec::new(), 0);
    for index in order {
        let Reach { offset, length } = reaches[index];
        let alone = Cells { offset, length, stride: length, count: 1 };
        if let Some(group) = groups.last_mut()
            && let Some(cells) = group.with(reaches[index])
            && cells.end() <= slots
            && cells.count <= 2 * (group.members.len() + 1)
            && cells.count * cells.length <= most.min(2 * (needed + length))
            && cost(&cells) <= cost(&group.cells) + cost(&alone)
        {
            (group.cells, needed) = (cells, needed + length);
            group.members.push(index);
        } else {
            groups.push(Group { cells: alone, members: vec![index] });
            needed = length;
        }
    }
    groups
}

/// The cheapest way to group reaches if they could be moved, and its cost. The longest must come first.
pub(super) fn best_classes(reaches: &[Reach], most: usize) -> (Vec<Range<usize>>, usize) {
    // By where it starts: the cost of the best way to group the rest, and where its first class ends.
    let mut best = vec![(0, 0); reaches.len() + 1];
    for start in (0..reaches.len()).rev() {
        let mut needed = 0;
        let class = |end: usize| {
            needed += reaches[end - 1].length;
            let read = (end - start) * reaches[start].length;
            (end == start + 1 || read <= most.min(2 * needed)).then(|| (LAUNCH_SLOTS + read + best[end].0, end))
        };
        best[start] = (start + 1..=reaches.len()).map_while(class).min().unwrap_or_default();
    }
    let class = |start: usize| (start < reaches.len()).then(|| start..best[start].1);
    (std::iter::successors(class(0), |last| class(last.end)).collect(), best[0].0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::mix;
    use pyrosome_checkpoint::capacity::GRANULE;

    #[test]
    fn every_sequence_gets_its_own_cell_and_padding_at_most_doubles_what_is_read() {
        let mut shared = 0;
        for seed in 0..300 {
            let (random, mut end) = (|salt: u64| mix(seed << 16 | salt) as usize, 0);
            let reach = |index: u64| {
                let length = GRANULE * (1 + random(index) % (1 + random(999) % 40));
                let offset = end + GRANULE * 4 * usize::from(random(100 + index) % 5 == 0);
                end = (offset + length).next_multiple_of(4 * GRANULE);
                Reach { offset, length }
            };
            let reaches: Vec<_> = (0..1 + seed % 60).map(reach).collect();
            let groups = find(&reaches, end, 30_000);
            assert!(groups.iter().flat_map(|group| group.members.clone()).eq(0..reaches.len()));
            for Group { cells, members } in &groups {
                let needed: usize = members.iter().map(|&index| reaches[index].length).sum();
                assert!(cells.count * cells.length <= 30_000.min(2 * needed) && cells.end() <= end, "{cells:?}");
                for Reach { offset, length } in members.iter().map(|&index| reaches[index]) {
                    assert!(
                        (offset - cells.offset) % cells.stride == 0
                            && offset + length <= cells.end()
                            && length <= cells.length
                    );
                }
            }
            shared += reaches.len() - groups.len();
        }
        assert!(shared > 2000, "{shared}");
    }

    #[test]
    fn classes_part_long_sequences_from_short_ones() {
        let lengths = [[50_000].as_slice(), &[4096; 10], &[3840; 5], &[256; 16]].concat();
        let reaches: Vec<_> = lengths.into_iter().map(|length| Reach { offset: 0, length }).collect();
        assert_eq!(best_classes(&reaches, 1 << 17).0, [0..1, 1..16, 16..32]);
        assert_eq!(best_classes(&[], 1 << 17), (Vec::new(), 0));
    }
}
