//! Experts in RAM that a GPU multiplies by, for a step with so many tokens that copying them there pays.
//!
//! They pass through two small ports in turn: the host fills one while the GPU works on the other.

use super::ExpertPorts;
use super::expert_stack::ExpertStack;
use super::pair_graph::{Pair, PairGraph, PairPorts};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::shape::bucket;
use pyrosome_checkpoint::capacity::{BORROWING_PAIRS, BORROWING_TOKENS, borrowing_room};
use pyrosome_ggml::{Device, Field, Tensor};
use std::rc::Rc;

/// CUDA reads this far past a quantized matrix, and multiplies that by zero. So it must hold numbers.
const OVERRUN_BYTES: usize = 1024;
/// Gate, up, down and their biases.
const MOST_TENSORS: usize = 6;

/// Room for some of a layer's experts on the GPU.
struct Room {
    stack: ExpertStack,
    /// Where each of its tensors starts in `bytes`.
    offsets: Vec<usize>,
    bytes: Field,
}

pub(super) struct BorrowedExperts {
    rooms: [Room; 2],
    ports: Rc<PairPorts>,
}

impl BorrowedExperts {
    pub fn new(loader: &mut Loader, stack: &ExpertStack) -> Result<Self, Error> {
        let (device, ports) = (loader.device, ExpertPorts::pairs(loader, true)?);
        let size =
            borrowing_room(loader.largest_lent_expert(), loader.config.experts().map_or(1, |experts| experts.count));
        let shared = match &mut loader.expert_ports.borrowed {
            Some(shared) => shared,
            none => {
                let port = || device.port(size + MOST_TENSORS * OVERRUN_BYTES, MOST_TENSORS);
                none.insert([port()?, port()?])
            }
        };
        let count = (size / stack.tensors().map(Tensor::matrix_bytes).sum::<usize>()).min(stack.experts.len());
        let rooms = shared.each_ref().map(|port| {
            let (mut port, mut offsets) = (port.anew(), Vec::new());
            let stack = stack.stand_in(count, |tensor| {
                let [columns, rows, _] = tensor.shape();
                let field = port.field(tensor.kind(), [columns, rows, count]);
                offsets.push(field.offset());
                Tensor::clone(&field)
            });
            Room { stack, offsets, bytes: port.fields() }
        });
        PairGraph::indexed(device, &ports, &rooms[0].stack, ports.most_rows()).graph.place(device)?;
        Ok(Self { rooms, ports })
    }

    /// Whether these pairs, in order of experts, are worth the copy.
    pub fn pay(tokens: usize, pairs: &[Pair]) -> bool {
        tokens >= BORROWING_TOKENS
            && pairs.len() >= BORROWING_PAIRS * pairs.chunk_by(|a, b| a.expert == b.expert).count()
    }

    /// Adds the weighted outputs of the pairs to `states`. `input` has a row per token.
    pub fn add(
        &self,
        device: &Device,
        lender: &ExpertStack,
        input: &[f32],
        pairs: &[Pair],
        states: &mut [f32],
    ) -> Result<(), Error> {
        let by_expert: Vec<&[Pair]> = pairs.chunk_by(|a, b| a.expert == b.expert).collect();
        let mut running: Option<(PairGraph, Vec<Pair>)> = None;
        for (experts, room) in by_expert.chunks(self.rooms[0].stack.experts.len()).zip(self.rooms.iter().cycle()) {
            room.fill(device, lender, &experts.iter().map(|pairs| pairs[0].expert).collect::<Vec<_>>());
            let renumbered = experts
                .iter()
                .enumerate()
                .flat_map(|(expert, pairs)| pairs.iter().map(move |&pair| Pair { expert, ..pair }));
            for pairs in renumbered.collect::<Vec<_>>().chunks(self.ports.most_rows()) {
                let graph = PairGraph::indexed(
                    device,
                    &self.ports,
                    &room.stack,
                    bucket(device, pairs.len(), self.ports.most_rows()),
                );
                running.iter().for_each(|(graph, pairs)| graph.finish(device, pairs, states));
                graph.start(device, input, pairs)?;
                running = Some((graph, pairs.to_vec()));
            }
        }
        running.iter().for_each(|(graph, pairs)| graph.finish(device, pairs, states));
        Ok(())
    }
}

impl Room {
    /// Queues the copy of these experts.
    fn fill(&self, device: &Device, lender: &ExpertStack, experts: &[usize]) {
        let (mut bytes, mut filled) = (self.bytes.host::<u8>(device), Vec::new());
        let limits = self.offsets[1..].iter().copied().chain([bytes.len()]);
        for ((tensor, &start), limit) in lender.tensors().zip(&self.offsets).zip(limits) {
            let end = start + experts.len() * tensor.matrix_bytes();
            let padded_end = limit.min((end + OVERRUN_BYTES).next_multiple_of(4));
            tensor.read_matrices(experts, &mut bytes[start..end], device.threads());
            bytes[end..padded_end].fill(0);
            filled.push(start..padded_end);
        }
        drop(bytes);
        filled.into_iter().for_each(|range| self.bytes.upload(device, range));
    }
}
