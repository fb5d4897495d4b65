//! Sets of ranks, one bit each.

pub(crate) fn bit(rank: usize) -> u64 {
    1 << rank
}

pub(crate) fn has(set: u64, rank: usize) -> bool {
    set & bit(rank) != 0
}

pub(crate) fn set(ranks: impl IntoIterator<Item = usize>) -> u64 {
    ranks.into_iter().fold(0, |set, rank| set | bit(rank))
}

/// The ranks of `set` in ascending order.
pub(crate) fn each(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let rank = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(rank)
    })
}
