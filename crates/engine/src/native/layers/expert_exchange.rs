//! One layer under the expert split: tokens travel to the ranks of their experts, and the weighted sums come back.

use super::{PairedExperts, Routed};
use crate::Error;
use bytemuck::{cast_slice, cast_slice_mut};
use pyrosome_comm::Group;
use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum};
use pyrosome_ggml::Device;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Host memory that is reused from layer to layer.
#[derive(Default)]
pub(in crate::native) struct Transit {
    arrived: Vec<f32>,
    routing: Routed,
    sums: Vec<f32>,
    result: Vec<f32>,
}

pub(in crate::native) struct ExpertExchange {
    pub placement: Placement,
    /// `None` if this rank holds no expert of the layer.
    pub stack: Option<Rc<PairedExperts>>,
    pub hidden: usize,
    pub per_token: usize,
    /// Whether it is the predictor's.
    pub predicts: bool,
}

impl ExpertExchange {
    /// Adds the experts' output to this rank's `states`, of which there may be none. Every rank must take part.
    pub fn add_routed(
        &self,
        device: &Device,
        group: &mut Group,
        (input, routed): (&[f32], &Routed),
        states: &mut [f32],
        Transit { arrived, routing: of_arrived, sums, result }: &mut Transit,
        in_collectives: &mut Duration,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let (experts, weights, top_k) = (&routed.experts[..], Some(&routed.weights[..]), self.per_token);
        let routing = Routing { placement: &self.placement, experts, weights, top_k, layout: Layout::Tokens };
        let mut dispatch = ep::dispatch(group, &routing, Rows::plain(cast_slice(input), 4 * self.hidden))?;
        arrived.resize(dispatch.handle(group)?.rows() * self.hidden, 0.0);
        let handle = dispatch.receive(group, RowsMut::plain(cast_slice_mut(arrived)))?;
        *in_collectives += start.elapsed();

        sums.clear();
        sums.resize(arrived.len(), 0.0);
        if let Some(stack) = self.stack.as_ref().filter(|_| handle.rows() > 0) {
            handle.local_experts().clone_into(&mut of_arrived.experts);
            handle.weights().clone_into(&mut of_arrived.weights);
            stack.add_routed(device, arrived, of_arrived, sums)?;
        }

        let start = Instant::now();
        result.resize(states.len(), 0.0);
        let combine = ep::combine(group, &handle, Sum::new(Element::F32, self.hidden), cast_slice(sums))?;
        combine.receive(group, &[cast_slice(states)], cast_slice_mut(result))?;
        *in_collectives += start.elapsed();
        states.copy_from_slice(result);
        Ok(())
    }
}
