//! A rank's part of the KV pool: for each layer with heads here, one row of keys and one of values per slot.

use super::order::Move;
use crate::Error;
use pyrosome_ggml::{Device, Kind, Tensor};

pub(super) struct Cache {
    kind: Kind,
    slots: usize,
    tensors: Vec<Tensor>,
    /// Slots below this have been zeroed or written. The rest are untouched, and take no memory yet.
    exposed: usize,
}

impl Cache {
    pub fn new(kind: Kind, slots: usize) -> Self {
        Self { kind, slots, tensors: Vec::new(), exposed: 0 }
    }

    pub fn add_tensor(&mut self, device: &Device, width: usize) -> Result<Tensor, Error> {
        let tensor = device.tensor(self.kind, [width, self.slots, 1])?;
        self.tensors.push(tensor.clone());
        Ok(tensor)
    }

    /// Attention multiplies masked slots by zero, which only works if they do not hold NaN.
    pub fn expose(&mut self, slots: usize) {
        if slots > self.exposed {
            for tensor in &self.tensors {
                tensor.zero(self.exposed * tensor.row_bytes()..slots * tensor.row_bytes());
            }
            self.exposed = slots;
        }
    }

    pub fn apply(&mut self, step: Move) {
        self.expose(step.to + step.count);
        self.tensors.iter().for_each(|tensor| tensor.copy_rows(step.from, step.to, step.count));
    }
}
