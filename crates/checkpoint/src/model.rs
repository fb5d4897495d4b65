//! The description of a model: enough to plan its shards without its files.

use crate::quantize::Recipe;
use crate::{Config, DataType, Weight};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorInfo {
    pub stored: DataType,
    /// The type in memory. A rank converts while it loads.
    pub held: DataType,
}

impl TensorInfo {
    pub(crate) fn new(weight: Weight, columns: usize, stored: DataType, recipe: Option<&Recipe>) -> Self {
        let held = match recipe {
            _ if weight.is_exact() => DataType::F32,
            Some(recipe) => recipe.choose(weight, columns, stored),
            None => stored,
        };
        Self { stored, held }
    }
}

/// A box within a weight: ranges of its columns, rows and matrices.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice(pub [Range<usize>; 3]);

impl Slice {
    pub fn shape(&self) -> [usize; 3] {
        self.0.clone().map(|range| range.len())
    }

    pub fn bytes(&self, data_type: DataType) -> usize {
        let [columns, rows, matrices] = self.shape();
        data_type.bytes(columns).saturating_mul(rows).saturating_mul(matrices)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub config: Config,
    pub tensors: BTreeMap<Weight, TensorInfo>,
}

impl Model {
    pub fn whole(&self, weight: Weight) -> Slice {
        Slice(weight.shape(&self.config).map(|size| 0..size))
    }

    /// The weight that turns hidden states into logits.
    pub fn head(&self) -> Weight {
        if self.tensors.contains_key(&Weight::Head) { Weight::Head } else { Weight::Embedding }
    }

    /// Checks a description that came from another node.
    pub fn is_valid(&self) -> bool {
        let present = |weight: &Weight| weight.is_optional() || self.tensors.contains_key(weight);
        self.config.validate().is_ok() && Weight::all(&self.config).iter().all(present)
    }
}
