//! Which ranks share a host, and which of them speaks for it to a rank elsewhere.

use std::sync::Arc;

use crate::Transport;
use crate::ranks::{self, bit, has};
use crate::setup::Connection;

/// For each rank, the ranks of its host. Every rank of a group holds the same.
#[derive(Clone)]
pub(crate) struct Hosts(Arc<[u64]>);

impl Hosts {
    /// Every rank on a host of its own.
    pub fn apart(size: usize) -> Self {
        Self((0..size).map(bit).collect())
    }

    pub fn found_by(rank: usize, connections: &[Connection]) -> Self {
        let sharing = connections.iter().filter(|connection| connection.info.transport == Transport::Shm);
        let mut neighbours: Vec<_> = connections.iter().map(|connection| connection.neighbours).collect();
        neighbours.insert(rank, ranks::set(sharing.map(|connection| connection.info.peer)));
        Self::from_neighbours(&neighbours)
    }

    /// Ranks form a host if each shares memory with all the others and with nobody else.
    pub fn from_neighbours(neighbours: &[u64]) -> Self {
        let circle = |rank: usize| neighbours.get(rank).map(|others| others | bit(rank));
        let host = |rank| {
            circle(rank).filter(|&own| ranks::each(own).all(|mate| circle(mate) == Some(own))).unwrap_or(bit(rank))
        };
        Self((0..neighbours.len()).map(host).collect())
    }

    pub fn neighbours(&self) -> Vec<u64> {
        self.0.to_vec()
    }

    pub fn ranks(&self) -> usize {
        self.0.len()
    }

    pub fn numbers(&self) -> Vec<usize> {
        let firsts = ranks::set(self.0.iter().map(|host| host.trailing_zeros() as usize));
        self.0.iter().map(|host| (firsts & (bit(host.trailing_zeros() as usize) - 1)).count_ones() as usize).collect()
    }

    /// The rank to which `source` hands its rows for `target`. Sources spread over the ranks of another host.
    pub fn gateway(&self, source: usize, target: usize) -> usize {
        let host = self.0[target];
        if has(host, source) {
            return target;
        }
        ranks::each(host).nth(source % host.count_ones() as usize).unwrap_or(target)
    }

    /// The ranks whose gateway from `source` is `gateway`.
    pub fn behind(&self, source: usize, gateway: usize) -> u64 {
        if has(self.0[gateway], source) {
            bit(gateway)
        } else if self.gateway(source, gateway) == gateway {
            self.0[gateway]
        } else {
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_that_all_share_memory_form_a_host() {
        assert_eq!(Hosts::from_neighbours(&[0b100, 0b1000, 0b001, 0b0010, 0]).numbers(), [0, 1, 0, 1, 2]);
        // A chain, and a neighbour that does not exist.
        assert_eq!(Hosts::from_neighbours(&[0b010, 0b101, 0b010, 1 << 63]).numbers(), [0, 1, 2, 3]);
    }
}
