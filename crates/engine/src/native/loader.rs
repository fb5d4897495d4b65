//! Brings a rank's slices from the checkpoint to the device, converting and fusing them on the way.

use super::cache::Cache;
use super::layers::{ExpertExchange, ExpertPorts};
use crate::Error;
use crate::figures::Meter;
use pyrosome_checkpoint::{Capacity, Checkpoint, Config, DataType, LayerShard, Slice, TensorInfo, Weight};
use pyrosome_comm::ep::Placement;
use pyrosome_ggml::{Contents, Device, Kind, Tensor, Usage};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

/// A GPU keeps the weights of several layers in one buffer, and their caches in another, of up to this size.
const BUFFER_BYTES: usize = 1 << 30;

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
    pub capacity: Capacity,
    pub layers_with_shared_routing: BTreeSet<usize>,
    pub expert_ports: ExpertPorts,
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

    /// This rank's slices of a layer: their sizes, and whether they lie in RAM beside a GPU.
    fn sizes(&self, layer: usize) -> impl Iterator<Item = (usize, bool)> {
        let of_layer = move |weight: &Weight| matches!(*weight, Weight::Layer(index, _) | Weight::Bias(index, _) if index == layer);
        self.slices.iter().filter(move |(weight, _)| of_layer(weight)).map(move |(weight, slice)| {
            let is_lent = weight.expert_layer(self.config).is_some() && self.ram_expert_layers.contains(&layer);
            (slice.bytes(self.checkpoint.model().tensors[weight].held), is_lent)
        })
    }

    /// The most that one expert in RAM weighs.
    pub fn largest_lent_expert(&self) -> usize {
        let mut by_layer = BTreeMap::<usize, usize>::new();
        for (weight, slice) in &self.slices {
            if let Some(layer) = weight.expert_layer(self.config).filter(|layer| self.ram_expert_layers.contains(layer))
            {
                *by_layer.entry(layer).or_default() +=
                    slice.bytes(self.checkpoint.model().tensors[weight].held) / slice.shape()[2];
            }
        }
        by_layer.into_values().max().unwrap_or(0)
    }

    /// Sets a GPU's buffers aside for as many of the first `layers` as suit one, and gives how many those are.
    pub fn set_aside(&self, layers: &[LayerShard]) -> Result<usize, Error> {
        if !self.device.is_gpu() {
            return Ok(layers.len());
        }
        let most = BUFFER_BYTES.min(self.device.largest_buffer() / 8 * 7);
        let (mut weights, mut caches, mut count) = (Vec::new(), Vec::new(), 0);
        for layer in layers {
            let own: Vec<_> = self.sizes(layer.index).filter(|(_, is_lent)| !is_lent).map(|(bytes, _)| bytes).collect();
            let cache =
                self.cache.tensor_bytes(self.config, layer.index, layer.kv_heads.len() * self.config.cached_values());
            if count > 0 && weights.iter().chain(&own).sum::<usize>().max(caches.iter().sum::<usize>() + cache) > most {
                break;
            }
            weights.extend(own);
            // Keys and values are two tensors, each with its padding.
            caches.extend([cache, 0]);
            count += 1;
        }
        self.device.set_aside(Contents::Weights, weights)?;
        self.device.set_aside(Contents::Variables, caches)?;
        Ok(count)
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
                    self.meter.watchdog.note_progress();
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
