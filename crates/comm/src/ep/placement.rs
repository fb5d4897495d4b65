//! Which rank holds which expert.

use std::sync::Arc;

use crate::error::{in_range, whole_units};
use crate::ranks::{self, bit};
use crate::{Error, MAX_RANKS};

/// The most experts in one placement.
pub const MAX_EXPERTS: usize = 1 << 20;

/// Where an expert lives: its rank, and its place among the experts of that rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Home {
    pub rank: u8,
    pub local: i32,
}

/// The rank of every expert. A rank numbers its own experts from 0, in the order of their global numbers.
#[derive(Clone, Debug)]
pub struct Placement {
    homes: Arc<[Home]>,
    experts_per_rank: Arc<[usize]>,
    digest: u64,
}

/// Where one rank's tokens are going.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    /// A token counts once for a rank, however many of its experts are there.
    pub tokens_per_rank: Vec<u32>,
    pub tokens_per_expert: Vec<u32>,
    /// Bit `r` says that the token goes to rank `r`.
    pub ranks_of_token: Vec<u64>,
}

impl Placement {
    /// Runs of consecutive experts. Where they do not divide evenly, the first ranks hold one more.
    pub fn even(experts: usize, ranks: usize) -> Result<Self, Error> {
        in_range("the number of ranks", ranks, 1, MAX_RANKS)?;
        in_range("the number of experts", experts, 1, MAX_EXPERTS)?;
        let run = |rank| std::iter::repeat_n(rank, experts / ranks + usize::from(rank < experts % ranks));
        Self::new(&(0..ranks).flat_map(run).collect::<Vec<_>>(), ranks)
    }

    /// Puts expert `e` on rank `owners[e]`. A rank may hold none.
    pub fn new(owners: &[usize], ranks: usize) -> Result<Self, Error> {
        in_range("the number of ranks", ranks, 1, MAX_RANKS)?;
        in_range("the number of experts", owners.len(), 1, MAX_EXPERTS)?;
        let mut experts_per_rank = vec![0; ranks];
        let place = |&rank: &usize| {
            let count = experts_per_rank.get_mut(rank).ok_or(Error::NoSuchRank { rank, size: ranks })?;
            *count += 1;
            Ok(Home { rank: rank as u8, local: *count as i32 - 1 })
        };
        let homes = owners.iter().map(place).collect::<Result<_, Error>>()?;
        Ok(Self {
            homes,
            experts_per_rank: experts_per_rank.into(),
            digest: crate::team::digest(owners.iter().copied()),
        })
    }

    pub fn experts(&self) -> usize {
        self.homes.len()
    }

    pub fn ranks(&self) -> usize {
        self.experts_per_rank.len()
    }

    /// The global numbers of a rank's experts, by local number.
    pub fn experts_of(&self, rank: usize) -> Vec<usize> {
        (0..self.experts()).filter(|&expert| usize::from(self.homes[expert].rank) == rank).collect()
    }

    /// Counts a routing without sending anything. `experts` holds `top_k` numbers for each token; -1 stands for none.
    pub fn count<I: Copy + Into<i64>>(&self, experts: &[I], top_k: usize) -> Result<Counts, Error> {
        let homes = self.locate(experts, top_k)?;
        let mut counts = Counts {
            tokens_per_rank: vec![0; self.ranks()],
            tokens_per_expert: vec![0; self.experts()],
            ranks_of_token: homes.chunks(top_k).map(ranks_of).collect(),
        };
        for expert in experts.iter().filter_map(|&expert| usize::try_from(expert.into()).ok()) {
            counts.tokens_per_expert[expert] += 1;
        }
        for rank in counts.ranks_of_token.iter().flat_map(|&set| ranks::each(set)) {
            counts.tokens_per_rank[rank] += 1;
        }
        Ok(counts)
    }

    pub(super) fn locate<I: Copy + Into<i64>>(&self, experts: &[I], top_k: usize) -> Result<Vec<Option<Home>>, Error> {
        in_range("top-k", top_k, 1, super::MAX_PAIRS)?;
        in_range("the number of tokens times top-k", experts.len(), 0, super::MAX_PAIRS)?;
        whole_units("the number of expert indices", experts.len(), top_k)?;
        let mut homes = Vec::with_capacity(experts.len());
        for (pair, &expert) in experts.iter().enumerate() {
            let expert = expert.into();
            let home = usize::try_from(expert).ok().and_then(|index| self.homes.get(index)).copied();
            if home.is_none() && expert != -1 {
                return Err(Error::NoSuchExpert { token: pair / top_k, expert, experts: self.experts() });
            }
            homes.push(home);
        }
        Ok(homes)
    }

    pub(super) fn experts_at(&self, rank: usize) -> usize {
        self.experts_per_rank[rank]
    }

    pub(super) fn digest(&self) -> u64 {
        self.digest
    }
}

pub(super) fn ranks_of(homes: &[Option<Home>]) -> u64 {
    homes.iter().flatten().fold(0, |set, home| set | bit(home.rank.into()))
}

impl Counts {
    /// A token counts once for a host. `hosts` is what [`Group::hosts`](crate::Group::hosts) gives.
    pub fn tokens_per_host(&self, hosts: &[usize]) -> Vec<u32> {
        let hosts = &hosts[..hosts.len().min(MAX_RANKS)];
        let count = |host| {
            let members = ranks::set((0..hosts.len()).filter(|&rank| hosts[rank] == host));
            self.ranks_of_token.iter().filter(|&&set| set & members != 0).count() as u32
        };
        hosts.iter().max().map_or(Vec::new(), |&last| (0..=last.min(MAX_RANKS - 1)).map(count).collect())
    }
}
