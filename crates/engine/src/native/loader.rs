//! Brings a rank's slices from the checkpoint to the device, converting and fusing them on the way.

use super::cache::Cache;
use super::layers::ExpertExchange;
use crate::Error;
use crate::figures::Meter;
use pyrosome_checkpoint::{Checkpoint, Config, DataType, Slice, TensorInfo, Weight};
use pyrosome_comm::ep::Placement;
use pyrosome_ggml::{Device, Kind, Tensor, Usage};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

pub(super) fn kind(data_type: DataType) -> Kind {
    Kind::from_id(data_type.id()).expect("checkpoints list only types that ggml has")
}

pub(super) struct Loader<'a> {
    pub device: &'a Device,
    /// The layers whose routed experts a rank on a GPU leaves in RAM.
    pub ram_expert_layers: Range<usize>,
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    pub slices: BTreeMap<Weight, Slice>,
    pub cache: Cache,
    /// Whether ranks of this stage could choose different experts at a near tie.
    pub mixed_kernels: bool,
    /// Under the expert split: this rank, and by layer with experts which rank holds each expert.
    pub placements: Option<(usize, BTreeMap<usize, Placement>)>,
    /// Those of the layers loaded so far.
    pub exchanges: Vec<Rc<ExpertExchange>>,
    pub loaded_bytes: u64,
    pub meter: &'a Meter,
}

impl Loader<'_> {
    /// With `in_ram`, what `load` loads stays off the GPU. A graph runs where its weights lie, so none may mix the two.
    pub fn placing<T>(&mut self, in_ram: bool, load: impl FnOnce(&mut Self) -> T) -> T {
        let own = self.device;
        self.device = if in_ram { own.host() } else { own };
        let loaded = load(self);
        self.device = own;
        loaded
    }

    /// The type and row count of this rank's slice of `weight`, if it has one.
    pub fn held(&self, weight: Weight) -> Option<(DataType, usize)> {
        let rows = self.slices.get(&weight)?.shape()[1];
        Some((self.checkpoint.model().tensors[&weight].held, rows))
    }

    /// This rank's slice of `weight`, if it has one.
    pub fn load(&mut self, weight: Weight, usage: Usage) -> Result<Option<Tensor>, Error> {
        self.held(weight).map(|_| self.fuse(&[weight], usage)).transpose()
    }

    /// One tensor with the rows of each of `weights` in turn. This rank holds them all, in one type.
    pub fn fuse(&mut self, weights: &[Weight], usage: Usage) -> Result<Tensor, Error> {
        let tensors = &self.checkpoint.model().tensors;
        let Slice([columns, _, matrices]) = self.slices[&weights[0]].clone();
        let rows = weights.iter().map(|weight| self.slices[weight].shape()[1]).sum();
        let tensor =
            self.device.weight(kind(tensors[&weights[0]].held), [columns.len(), rows, matrices.len()], usage)?;

        let mut upload = tensor.upload();
        let (mut values, mut converted) = (Vec::new(), Vec::new());
        let matrices = match (weights[0].expert_layer(self.config), &self.placements) {
            (Some(layer), Some((rank, placements))) => placements[&layer].experts_of(*rank),
            _ => matrices.collect(),
        };
        for matrix in matrices {
            for &weight in weights {
                let TensorInfo { stored, held } = tensors[&weight];
                let slice = Slice([columns.clone(), self.slices[&weight].0[1].clone(), matrix..matrix + 1]);
                self.checkpoint.read(weight, &slice, |bytes| {
                    if stored == held {
                        return upload.push(bytes);
                    }
                    values.resize(bytes.len() / stored.bytes(columns.len()) * columns.len(), 0.0);
                    kind(stored).decode(bytes, &mut values);
                    kind(held).encode(&values, columns.len(), &mut converted);
                    upload.push(&converted);
                })?;
            }
        }
        upload.finish();
        self.loaded_bytes += tensor.bytes() as u64;
        self.meter.update(|figures| figures.loaded_bytes = self.loaded_bytes);
        Ok(tensor)
    }

    /// A weight that the model defines by its config and not in a file.
    pub fn constant(&mut self, values: &[f32]) -> Result<Tensor, Error> {
        let tensor = self.device.weight(Kind::F32, [values.len(), 1, 1], Usage::Plain)?;
        tensor.write(0, bytemuck::cast_slice(values));
        Ok(tensor)
    }
}
