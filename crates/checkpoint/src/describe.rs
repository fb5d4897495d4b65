//! A model's description without its weights.

use crate::quantize::Recipe;
use crate::safetensors::{self, Outline};
use crate::{Checkpoint, Error, Model, Problem, TensorInfo, Weight};
use std::path::Path;

impl Model {
    /// The model that `Checkpoint::open` finds. A `config.json`, or a folder with no more than that, is enough.
    pub fn describe(path: &Path, quantize: Option<&str>) -> Result<Self, Error> {
        let inside = path.join("config.json");
        let config_path = if inside.exists() && safetensors::lacks_weights(path) {
            &inside
        } else if !path.is_dir() && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            path
        } else {
            return Checkpoint::open(path, quantize).map(|checkpoint| checkpoint.model().clone());
        };
        Self::foretell(config_path, quantize).map_err(|problem| problem.at(config_path))
    }

    fn foretell(config_path: &Path, quantize: Option<&str>) -> Result<Self, Problem> {
        let recipe = quantize.map(Recipe::parse).transpose()?;
        let Outline { config, stored, tied } = safetensors::outline(config_path)?;
        let present = |weight: &Weight| match weight {
            Weight::Head => !tied,
            _ => !weight.is_optional(),
        };
        let info =
            |weight: Weight| (weight, TensorInfo::new(weight, weight.shape(&config)[0], stored, recipe.as_ref()));
        let tensors = Weight::all(&config).into_iter().filter(present).map(info).collect();
        Ok(Self { config, tensors })
    }
}
