//! A made-up Engram table whose rows any rank can compute.

use pyrosome_comm::engram::Engram;
use pyrosome_comm::{Error, Group};

use super::moe::UNTOUCHED;
use super::{bytes, random};

pub struct Table {
    /// By layer and rank.
    pub rows: Vec<Vec<usize>>,
    pub row_bytes: usize,
}

impl Table {
    pub fn expected(&self, layer: usize, rows: &[i64]) -> Vec<u8> {
        let content = |&row: &i64| match usize::try_from(row) {
            Ok(row) => bytes(row * self.rows.len() + layer, self.row_bytes),
            Err(_) => vec![0; self.row_bytes],
        };
        rows.iter().map(content).collect::<Vec<_>>().concat()
    }

    pub fn create(&self, group: &mut Group) -> Engram {
        let rank = group.rank();
        let engram =
            Engram::create(group, &Vec::from_iter(self.rows.iter().map(|rows| rows[rank])), self.row_bytes).unwrap();
        let shard = |(layer, rows): (usize, &Vec<usize>)| {
            let first: usize = rows[..rank].iter().sum();
            self.expected(layer, &Vec::from_iter(first as i64..(first + rows[rank]) as i64))
        };
        let shards: Vec<_> = self.rows.iter().enumerate().map(shard).collect();
        engram.write(group, &Vec::from_iter(shards.iter().map(Vec::as_slice))).unwrap();
        engram
    }

    /// Random rows of a layer, -1 among them.
    pub fn draw(&self, layer: usize, seed: usize, count: usize) -> Vec<i64> {
        let total: usize = self.rows[layer].iter().sum();
        random(seed).take(count).map(|bits| (bits % (total as u64 + 1)) as i64 - 1).collect()
    }

    /// Rows of the first layer.
    pub fn fetch(&self, engram: &Engram, group: &mut Group, rows: &[i64]) -> Result<Vec<u8>, Error> {
        let mut out = vec![UNTOUCHED; rows.len() * self.row_bytes];
        engram.fetch(group, 0, rows)?.wait(group, &mut out).map(|()| out)
    }
}
