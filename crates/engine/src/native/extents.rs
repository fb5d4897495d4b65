//! Who owns which slots of the KV pool. It handles counts only, and tells the ranks what to move.
//!
//! ggml's attention has no block table, so each sequence owns one contiguous extent, which grows by moving.

use super::GRANULE;
use super::order::Move;
use crate::step::SequenceId;

#[derive(Clone, Copy)]
struct Extent {
    sequence: SequenceId,
    offset: usize,
    capacity: usize,
    /// The tokens stored so far.
    length: usize,
}

pub(super) struct Extents {
    slots: usize,
    /// In order of offset.
    extents: Vec<Extent>,
    moves: Vec<Move>,
}

impl Extents {
    pub fn new(slots: usize) -> Self {
        Self { slots, extents: Vec::new(), moves: Vec::new() }
    }

    fn index(&self, sequence: SequenceId) -> Option<usize> {
        self.extents.iter().position(|extent| extent.sequence == sequence)
    }

    pub fn holds(&self, sequence: SequenceId) -> bool {
        self.index(sequence).is_some()
    }

    pub fn sequences(&self) -> usize {
        self.extents.len()
    }

    pub fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        let capacity = tokens.max(1).next_multiple_of(GRANULE);
        let index = self.index(sequence);
        let held = index.map_or(0, |index| self.extents[index].capacity);
        if capacity <= held {
            return true;
        }
        if self.extents.iter().map(|extent| extent.capacity).sum::<usize>() - held + capacity > self.slots {
            return false;
        }
        let index = index.unwrap_or_else(|| {
            self.extents.push(Extent { sequence, offset: self.slots, capacity: 0, length: 0 });
            self.extents.len() - 1
        });
        let limit = self.extents.get(index + 1).map_or(self.slots, |next| next.offset);
        if self.extents[index].offset + capacity > limit {
            match self.first_gap(sequence, capacity) {
                Some(offset) => self.relocate(index, offset),
                None => self.gather_room_after(index),
            }
        }
        self.extents[index].capacity = capacity;
        self.extents.sort_by_key(|extent| extent.offset);
        true
    }

    /// The lowest offset with `capacity` free slots, counting those of `sequence` as free.
    fn first_gap(&self, sequence: SequenceId, capacity: usize) -> Option<usize> {
        let mut start = 0;
        for other in self.extents.iter().filter(|extent| extent.sequence != sequence) {
            if other.offset - start >= capacity {
                break;
            }
            start = other.offset + other.capacity;
        }
        (start + capacity <= self.slots).then_some(start)
    }

    /// Packs extents up to `index` against the start of the pool and the rest against its end.
    fn gather_room_after(&mut self, index: usize) {
        let (mut low, mut high) = (0, self.slots);
        for earlier in 0..=index {
            self.relocate(earlier, low);
            low += self.extents[earlier].capacity;
        }
        for later in (index + 1..self.extents.len()).rev() {
            high -= self.extents[later].capacity;
            self.relocate(later, high);
        }
    }

    fn relocate(&mut self, index: usize, offset: usize) {
        let extent = &mut self.extents[index];
        if extent.length > 0 && extent.offset != offset {
            self.moves.push(Move { from: extent.offset, to: offset, count: extent.length });
        }
        extent.offset = offset;
    }

    pub fn release(&mut self, sequence: SequenceId) {
        self.extents.retain(|extent| extent.sequence != sequence);
    }

    /// Records that `count` tokens are stored from `position` on, and gives the extent's first slot.
    /// `None` if that would leave a hole or pass the reserved room.
    pub fn store(&mut self, sequence: SequenceId, position: usize, count: usize) -> Option<usize> {
        let extent = self.extents.iter_mut().find(|extent| extent.sequence == sequence)?;
        (position <= extent.length && position + count <= extent.capacity).then(|| {
            extent.length = position + count;
            extent.offset
        })
    }

    pub fn take_moves(&mut self) -> Vec<Move> {
        std::mem::take(&mut self.moves)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::mix;
    use std::collections::BTreeMap;

    #[test]
    fn every_sequence_keeps_its_tokens_and_room_is_refused_only_when_the_pool_is_full() {
        let slots = 16 * GRANULE;
        let (mut extents, mut pool) = (Extents::new(slots), vec![0; slots]);
        let mut expected: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        let (mut moved, mut refused) = (0, 0);
        for round in 0..5000 {
            let random = |salt: u64| mix(round * 8 + salt);
            let sequence = random(0) % 8;
            if random(1) % 6 == 0 {
                extents.release(sequence);
                expected.remove(&sequence);
                continue;
            }
            let (position, count) = (expected.get(&sequence).map_or(0, Vec::len), 1 + random(2) as usize % 300);
            let others = expected.iter().filter(|(id, _)| **id != sequence);
            let taken: usize = others.map(|(_, tokens)| tokens.len().next_multiple_of(GRANULE)).sum();
            let granted = extents.reserve(sequence, position + count);
            assert_eq!(granted, taken + position + count <= slots);
            for step in extents.take_moves() {
                pool.copy_within(step.from..step.from + step.count, step.to);
                moved += 1;
            }
            if granted {
                let offset = extents.store(sequence, position, count).unwrap();
                pool[offset + position..][..count].fill(round);
                expected.entry(sequence).or_default().resize(position + count, round);
            } else {
                refused += 1;
            }
            for (&id, tokens) in &expected {
                let offset = extents.store(id, tokens.len(), 0).unwrap();
                assert_eq!(&pool[offset..][..tokens.len()], tokens, "sequence {id} in round {round}");
            }
        }
        assert!(moved > 100 && refused > 100, "{moved} moves and {refused} refusals prove too little");
    }
}
