//! A recorded forward pass: graph segments, and what the host does between them.

use super::batch::Batch;
use super::layers::{ExpertExchange, ExpertStack, Routed, Transit};
use crate::figures::timed;
use crate::{Error, Work};
use bytemuck::cast_slice;
use pyrosome_checkpoint::Config;
use pyrosome_comm::Group;
use pyrosome_ggml::{Device, Graph, Input, Output, Segment};
use std::rc::Rc;

#[derive(Clone)]
pub(super) enum Op {
    /// Replaces the hidden states with a segment's result.
    Compute {
        segment: Segment,
        input: Input,
        output: Output,
    },
    /// Stands in for a segment in which this rank has nothing to add.
    Clear {
        values: usize,
    },
    AllReduce,
    Route {
        segment: Segment,
        input: Input,
        /// What the experts' output is added to, unless that is zero.
        addend: Option<Output>,
        /// The experts' input, the chosen experts and their weights.
        routing: [Output; 3],
    },
    CountRouting {
        layer: usize,
    },
    /// Counts a routing that the device has followed by itself.
    CountChosen {
        layer: usize,
        experts: Output,
    },
    /// Makes every rank follow the first one's routing.
    ShareRouting,
    /// Adds the output of this rank's experts to the hidden states.
    Experts(Rc<ExpertStack>),
    /// Adds the output of experts on any rank.
    Exchange(Rc<ExpertExchange>),
    ReadLogits(Output),
}

/// The host memory that programs work in. It is reused from step to step.
#[derive(Default)]
pub(super) struct Buffers {
    pub hidden: Vec<f32>,
    pub logits: Vec<f32>,
    /// By layer and expert: how many of this rank's tokens chose it.
    pub expert_load: Vec<Vec<u32>>,
    routed: Routed,
    pub transit: Transit,
    /// Of the step that is running.
    pub work: Work,
}

impl Buffers {
    pub fn new(config: &Config) -> Self {
        let expert_load = config.experts.map(|experts| vec![vec![0; experts.count]; config.layers]);
        Self { expert_load: expert_load.unwrap_or_default(), ..Self::default() }
    }
}

pub(super) struct Program {
    pub batch: Batch,
    pub graph: Graph,
    pub ops: Vec<Op>,
}

#[cfg(test)]
thread_local! {
    /// The control of the reference tests, which must fail without the all-reduce.
    pub(super) static SKIP_ALL_REDUCE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Program {
    pub fn run(&self, device: &Device, group: &mut Group, team: &[usize], buffers: &mut Buffers) -> Result<(), Error> {
        let Buffers { hidden, logits, expert_load, routed, transit, work: Work { collectives, .. } } = buffers;
        let graph = &self.graph;
        for op in &self.ops {
            match *op {
                Op::Compute { segment, input, output } => {
                    graph.run(device, segment, &[(input, cast_slice(hidden))])?;
                    graph.read(device, output, hidden);
                }
                Op::Clear { values } => {
                    hidden.clear();
                    hidden.resize(values, 0.0);
                }
                #[cfg(test)]
                Op::AllReduce if SKIP_ALL_REDUCE.get() => {}
                Op::AllReduce => timed(collectives, || group.among(team)?.all_reduce(hidden))?,
                Op::Route { segment, input, addend, routing: [normed, experts, weights] } => {
                    graph.run(device, segment, &[(input, cast_slice(hidden))])?;
                    graph.read(device, normed, &mut routed.input);
                    graph.read(device, experts, &mut routed.experts);
                    graph.read(device, weights, &mut routed.weights);
                    if let Some(addend) = addend {
                        graph.read(device, addend, hidden);
                    } else {
                        hidden.clear();
                        hidden.resize(routed.input.len(), 0.0);
                    }
                }
                Op::CountRouting { layer } => count(&mut expert_load[layer], &routed.experts),
                Op::CountChosen { layer, experts } => {
                    let mut chosen = Vec::new();
                    graph.read(device, experts, &mut chosen);
                    count(&mut expert_load[layer], &chosen);
                }
                Op::Exchange(ref exchange) => {
                    exchange.add_routed(device, group, routed, hidden, transit, collectives)?
                }
                Op::ShareRouting => timed(collectives, || share_routing(group, team, routed))?,
                Op::Experts(ref stack) => stack.add_routed(device, routed, hidden)?,
                Op::ReadLogits(output) => graph.read(device, output, logits),
            }
        }
        Ok(())
    }
}

fn count(load: &mut [u32], chosen: &[i32]) {
    for &expert in chosen {
        if let Some(count) = load.get_mut(expert as usize) {
            *count = count.saturating_add(1);
        }
    }
}

fn share_routing(group: &mut Group, team: &[usize], routed: &mut Routed) -> Result<(), Error> {
    let (experts, weights): (&mut [u8], &mut [u8]) =
        (bytemuck::cast_slice_mut(&mut routed.experts), bytemuck::cast_slice_mut(&mut routed.weights));
    let mut bytes = [&*experts, &*weights].concat();
    group.among(team)?.broadcast(team[0], &mut bytes)?;
    if bytes.len() != experts.len() + weights.len() {
        return Err(Error::Malformed(team[0]));
    }
    let (chosen, weighted) = bytes.split_at(experts.len());
    experts.copy_from_slice(chosen);
    weights.copy_from_slice(weighted);
    Ok(())
}
