//! Whether a request for a model that is not loaded would find room.

use super::survey::{Survey, Terms};
use crate::Node;
use crate::files::blocking;
use pyrosome_checkpoint::Model;
use pyrosome_planner::Options;

impl Node {
    /// It waits for nothing, and so is hopeful while nodes are still being measured.
    pub(crate) async fn could_place(&self, model: &Model) -> bool {
        let survey = Survey::imagined(model.clone());
        let topology = self.peek(|state| {
            let apart: Vec<_> = state.evictable("").into_iter().map(|(key, _)| key).collect();
            state.is_measured().then(|| state.topology(&survey, &Terms { apart: &apart, download: true, avoid: &[] }))
        });
        let Some(topology) = topology else { return true };
        blocking(move || !pyrosome_planner::rank(&survey.model, &topology, &Options::default()).plans.is_empty()).await
    }
}
