//! Creating, finding and removing the shared memory of one pair.

use std::fs::File;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use crate::error::violation;
use crate::os::{self, Mapping};
use crate::shared::{Name, SharedId};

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

/// A header and two rings. Its name is removed when the peer opens it, or else when it is dropped.
pub(crate) struct Segment {
    mapping: Mapping,
    ring_bytes: usize,
    _name: Option<Name>,
}

impl Segment {
    pub(super) const HEADER_BYTES: usize = 4096;

    pub fn create(group_size: usize) -> io::Result<(Self, SegmentOffer)> {
        let (id, name, file) = Name::create()?;
        // Half of a small /dev/shm is left to others, and the first pairs do not take the share of the last.
        let budget = os::shared_capacity(&file).map_or(GROUP_BUDGET_BYTES, |bytes| GROUP_BUDGET_BYTES.min(bytes / 2));
        let ring_bytes = shrink_to_fit(ring_bytes_for(group_size, budget), |bytes| os::reserve(&file, bytes))?;
        Ok((Self::map(&file, ring_bytes, Some(name))?, SegmentOffer { id, ring_bytes }))
    }

    pub fn open(SegmentOffer { id, ring_bytes }: SegmentOffer) -> io::Result<Self> {
        if !ring_bytes.is_power_of_two() || !(MIN_RING_BYTES..=MAX_RING_BYTES).contains(&ring_bytes) {
            return Err(violation("the offered ring size is invalid"));
        }
        let file = id.open()?;
        drop(Name::from(id));
        Self::map(&file, ring_bytes, None)
    }

    fn map(file: &File, ring_bytes: usize, name: Option<Name>) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(file, total_bytes(ring_bytes))?, ring_bytes, _name: name })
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
    fn a_segment_loses_its_name_when_opened_or_dropped() {
        let (_creator, offer) = Segment::create(2).unwrap();
        let _opener = Segment::open(offer).unwrap();
        assert_eq!(Segment::open(offer).err().unwrap().kind(), ErrorKind::NotFound);

        let offer = Segment::create(2).unwrap().1;
        assert_eq!(Segment::open(offer).err().unwrap().kind(), ErrorKind::NotFound);
    }

    #[test]
    fn an_offer_with_a_false_size_is_refused() {
        for ring_bytes in [0, 3 << 14, MAX_RING_BYTES, usize::MAX] {
            let (_creator, offer) = Segment::create(MAX_RANKS).unwrap();
            let error = Segment::open(SegmentOffer { ring_bytes, ..offer }).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_segment_is_private_and_fully_backed() {
        use std::os::unix::fs::MetadataExt;
        let (_creator, offer) = Segment::create(2).unwrap();
        let metadata = std::fs::metadata(format!("/dev/shm{}", offer.id.name().to_str().unwrap())).unwrap();
        assert_eq!(metadata.mode() & 0o777, 0o600);
        assert!(metadata.blocks() * 512 >= total_bytes(offer.ring_bytes) as u64);
    }
}
