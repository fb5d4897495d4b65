//! What a rank reads of a checkpoint.

use crate::{Layout, Model, Slice, Weight};

impl Layout {
    /// Every slice that `rank` reads while it loads, or `None` as for `shard`.
    ///
    /// Under the expert split, a weight has a slice for each run of the rank's own experts.
    pub fn slices(&self, model: &Model, rank: usize) -> Option<Vec<(Weight, Slice)>> {
        let mut slices = Vec::new();
        for (weight, slice) in self.shard(model, rank)?.slices(model) {
            let (Some(layer), Some(expert_ranks)) = (weight.expert_layer(&model.config), &self.expert_ranks) else {
                slices.push((weight, slice));
                continue;
            };
            let (Slice([columns, rows, _]), mut end) = (slice, 0);
            for run in expert_ranks.get(layer)?.chunk_by(|one, next| one == next) {
                end += run.len();
                if usize::from(run[0]) == rank {
                    slices.push((weight, Slice([columns.clone(), rows.clone(), end - run.len()..end])));
                }
            }
        }
        Some(slices)
    }
}
