//! Creating and finding the shared memory of one pair.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::violation;
use crate::os::Mapping;
use crate::shared::{self, Lender, SharedId};

const MIN_RING_BYTES: usize = 16 << 10;
const MAX_RING_BYTES: usize = 1 << 20;

/// What the rings of a whole group may take, should all of its ranks share a host.
const GROUP_BUDGET_BYTES: usize = 128 << 20;

/// All that a peer on the same host needs to map a segment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SegmentOffer {
    id: SharedId,
    ring_bytes: usize,
}

/// A header and two rings.
pub(crate) struct Segment {
    mapping: Mapping,
    ring_bytes: usize,
}

impl Segment {
    pub(super) const HEADER_BYTES: usize = 4096;

    /// The offer holds for as long as `lender` lives.
    pub fn create(group_size: usize, lender: &mut Lender) -> io::Result<(Self, SegmentOffer)> {
        let file = shared::create()?;
        // Half of a small /dev/shm is left to others, and the first pairs do not take the share of the last.
        let budget = shared::capacity(&file).map_or(GROUP_BUDGET_BYTES, |bytes| GROUP_BUDGET_BYTES.min(bytes / 2));
        let ring_bytes = shrink_to_fit(ring_bytes_for(group_size, budget), |bytes| shared::reserve(&file, bytes))?;
        Ok((Self::map(&file, ring_bytes)?, SegmentOffer { id: lender.lend(file)?, ring_bytes }))
    }

    pub fn open(SegmentOffer { id, ring_bytes }: SegmentOffer, patience: Duration) -> io::Result<Self> {
        if !ring_bytes.is_power_of_two() || !(MIN_RING_BYTES..=MAX_RING_BYTES).contains(&ring_bytes) {
            return Err(violation("the offered ring size is invalid"));
        }
        Self::map(&id.open(patience)?, ring_bytes)
    }

    fn map(file: &File, ring_bytes: usize) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(file, total_bytes(ring_bytes))?, ring_bytes })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// A power of two.
    pub(super) fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }
}

fn total_bytes(ring_bytes: usize) -> usize {
    Segment::HEADER_BYTES + 2 * ring_bytes
}

fn ring_bytes_for(group_size: usize, budget: usize) -> usize {
    let rings = (group_size * (group_size - 1)).max(1);
    1 << (budget / rings).clamp(MIN_RING_BYTES, MAX_RING_BYTES).ilog2()
}

/// The largest ring size, up to the wanted one, whose segment can be reserved.
fn shrink_to_fit(mut ring_bytes: usize, reserve: impl Fn(usize) -> io::Result<()>) -> io::Result<usize> {
    loop {
        match reserve(total_bytes(ring_bytes)) {
            Err(error) if error.kind() == ErrorKind::StorageFull && ring_bytes > MIN_RING_BYTES => ring_bytes /= 2,
            outcome => return outcome.map(|()| ring_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_RANKS;

    #[test]
    fn the_rings_of_any_group_fit_the_budget() {
        for size in 2..=MAX_RANKS {
            assert!(size * (size - 1) * ring_bytes_for(size, GROUP_BUDGET_BYTES) <= GROUP_BUDGET_BYTES, "{size} ranks");
        }
    }

    #[test]
    fn rings_shrink_to_the_space_left_and_then_give_up() {
        let space = |free| move |bytes| if bytes <= free { Ok(()) } else { Err(ErrorKind::StorageFull.into()) };
        assert_eq!(shrink_to_fit(MAX_RING_BYTES, space(200 << 10)).unwrap(), 64 << 10);
        assert_eq!(shrink_to_fit(MAX_RING_BYTES, space(8 << 10)).unwrap_err().kind(), ErrorKind::StorageFull);
    }

    #[test]
    fn an_offer_with_a_false_size_is_refused() {
        let mut lender = Lender::new(true);
        for ring_bytes in [0, 3 << 14, MAX_RING_BYTES, usize::MAX] {
            let (_creator, offer) = Segment::create(MAX_RANKS, &mut lender).unwrap();
            let error = Segment::open(SegmentOffer { ring_bytes, ..offer }, Duration::from_secs(60)).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }
}
