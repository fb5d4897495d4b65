//! Which pairs of ranks carry tensors, and what that makes of a team.

use crate::GroupConfig;
use crate::ranks::{self, bit, has};
use crate::team::digest;

/// How the members of a team reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Each directly. A team that is neither a chain nor a ring has to, whatever its links.
    Mesh,
    /// Through those next to it in the team's order.
    Chain,
    /// The same, and the last is next to the first.
    Ring,
}

/// For each rank, its neighbours. Empty if all ranks are.
#[derive(Default)]
pub(crate) struct Wiring(Vec<u64>);

impl Wiring {
    pub fn new(config: &GroupConfig) -> Self {
        config.neighbours.as_ref().map_or_else(Self::default, |pairs| Self::of(config.size(), pairs))
    }

    fn of(size: usize, pairs: &[[usize; 2]]) -> Self {
        let mut neighbours = vec![0; size];
        for &[first, second] in pairs {
            neighbours[first] |= bit(second);
            neighbours[second] |= bit(first);
        }
        let is_mesh = neighbours.iter().all(|set| set.count_ones() as usize == size - 1);
        Self(if is_mesh { Vec::new() } else { neighbours })
    }

    pub fn joins(&self, first: usize, second: usize) -> bool {
        self.0.get(first).is_none_or(|&neighbours| has(neighbours, second))
    }

    pub fn digest(&self) -> u64 {
        digest(self.0.iter().map(|&neighbours| neighbours as usize))
    }

    pub fn shape(&self, members: &[usize]) -> Shape {
        if self.0.is_empty() {
            return Shape::Mesh;
        }
        let team = ranks::set(members.iter().copied());
        let is_mesh = members.iter().all(|&member| team & !(self.0[member] | bit(member)) == 0);
        if is_mesh || !members.windows(2).all(|pair| self.joins(pair[0], pair[1])) {
            Shape::Mesh
        } else if self.joins(members[0], members[members.len() - 1]) {
            Shape::Ring
        } else {
            Shape::Chain
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_teams_shape_follows_its_order() {
        let ring = Wiring::of(4, &[[0, 1], [2, 1], [2, 3], [3, 0]]);
        let teams: [&[usize]; 6] = [&[0, 1, 2, 3], &[2, 1, 0, 3], &[3, 0, 1], &[0, 2, 1, 3], &[0, 1], &[2]];
        use Shape::{Chain, Mesh, Ring};
        assert_eq!(teams.map(|team| ring.shape(team)), [Ring, Ring, Chain, Mesh, Mesh, Mesh]);
        assert_eq!(Wiring::of(3, &[[0, 1], [1, 2], [2, 0]]).digest(), Wiring::default().digest());
    }
}
