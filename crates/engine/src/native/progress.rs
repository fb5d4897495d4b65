//! Runs a program, or those of a step's two halves in turns: one computes while the other's sum travels.

use super::layers::Routed;
use super::order::Order;
use super::program::{Buffers, Op, Program, RoutingFields, StopBuffers, Sum, count, live_rows, upload_padded};
use crate::Error;
use crate::figures::timed;
use pyrosome_comm::{Group, ROUNDED_BLOCK};
use pyrosome_ggml::Device;
use std::cell::RefMut;

#[cfg(test)]
thread_local! {
    /// The control of the reference tests, which must fail without the all-reduce.
    pub(super) static SKIP_ALL_REDUCE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// The ranks that share a stage.
pub(super) struct Team<'t> {
    pub group: &'t mut Group,
    pub ranks: &'t [usize],
}

/// The part of a collective that touches no device, and so may run on another thread.
type Travel<'t> = &'t mut (dyn FnMut() -> Result<(), Error> + Send);

/// How far a program has got.
struct Progress<'p> {
    program: &'p Program,
    done: usize,
    /// The rows that are no padding, before and after the last layer has dropped some.
    live: [usize; 2],
    /// Those of the latest stop.
    sums: &'p [Sum],
    routing: Option<&'p RoutingFields>,
    rows: usize,
    buffers: &'p mut StopBuffers,
}

impl<'p> Progress<'p> {
    fn new((program, order): (&'p Program, &Order), buffers: &'p mut StopBuffers) -> Self {
        let live = [false, true].map(|is_narrowed| live_rows(order, is_narrowed));
        Self { program, done: 0, live, sums: &[], routing: None, rows: live[0], buffers }
    }

    /// Goes on to the next operation that needs other ranks, and gives that. The last segment is only queued.
    fn compute(&mut self, device: &Device, expert_load: &mut [Vec<u32>]) -> Result<Option<&'p Op>, Error> {
        let Self { program, done, live, sums, routing: latest, rows, buffers: StopBuffers { routed, .. } } = self;
        while let Some(op) = program.ops.get(*done) {
            *done += 1;
            match op {
                Op::Compute(segment) => program.graph.run(device, *segment)?,
                Op::Supplied(entry) => *sums = std::slice::from_ref(entry),
                Op::Fetch { sums: own, routing, is_narrowed } => {
                    (*sums, *latest, *rows) = (own, routing.as_ref(), live[usize::from(*is_narrowed)]);
                    let rows = *rows;
                    routing.iter().for_each(|routing| routing.all.download_all(device));
                    for Sum { field, .. } in sums.iter().filter(|sum| sum.has_part) {
                        field.download(device, 0..rows * field.row_bytes());
                    }
                    sums.iter().filter(|sum| !sum.has_part).for_each(|sum| sum.values(device, rows).fill(0.0));
                    if let Some(RoutingFields { experts, weights, .. }) = routing {
                        let choices = rows * experts.shape()[0];
                        experts.host(device)[..choices].clone_into(&mut routed.experts);
                        weights.host(device)[..choices].clone_into(&mut routed.weights);
                    }
                }

                Op::CountRouting { layer } => count(&mut expert_load[*layer], &routed.experts),
                Op::Experts(experts) => {
                    let input = experts_input(*latest, device, *rows);
                    experts.add_routed(device, &input, routed, &mut sums[0].values(device, *rows))?
                }
                Op::Upload => {
                    sums.iter().for_each(|Sum { field, .. }| field.upload(device, 0..*rows * field.row_bytes()))
                }
                Op::UploadPadded => sums.iter().for_each(|Sum { field, .. }| upload_padded(device, field, *rows)),
                #[cfg(test)]
                Op::AllReduce if SKIP_ALL_REDUCE.get() => {}
                Op::ShareRouting | Op::Exchange(_) | Op::AllReduce => return Ok(Some(op)),
            }
        }
        program.all_choices.download_all(device);
        Ok(None)
    }

    /// Shares a routing or sums over the team, where `wait` sees the bytes travel.
    fn meet(
        &mut self,
        op: &Op,
        device: &Device,
        Team { group, ranks }: &mut Team,
        rounds_sums: bool,
        wait: impl FnOnce(Travel) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { sums, rows, buffers: StopBuffers { routed, joined }, .. } = self;
        if matches!(op, Op::ShareRouting) {
            return wait(&mut || share_routing(group, ranks, routed));
        }
        // A block must not span two tokens, or one request's values could spoil another's.
        let rounds = rounds_sums && sums.iter().all(|sum| sum.field.shape()[0].is_multiple_of(ROUNDED_BLOCK));
        let all_reduce = |values: &mut [f32]| {
            wait(&mut || {
                let mut team = group.among(ranks)?;
                Ok(if rounds { team.all_reduce_rounded(values) } else { team.all_reduce(values) }?)
            })
        };
        if let [only] = sums {
            return all_reduce(&mut only.values(device, *rows));
        }
        joined.clear();
        sums.iter().for_each(|sum| joined.extend_from_slice(&sum.values(device, *rows)));
        all_reduce(joined)?;
        let mut all = joined.iter();
        sums.iter()
            .for_each(|sum| sum.values(device, *rows).iter_mut().zip(&mut all).for_each(|(own, sum)| *own = *sum));
        Ok(())
    }
}

/// Runs up to the last segment, which it only queues.
pub(super) fn run(
    device: &Device,
    step: (&Program, &Order),
    mut team: Team,
    buffers: &mut Buffers,
) -> Result<(), Error> {
    let Buffers { expert_load, stops, transit, rounds_sums, work } = buffers;
    let mut progress = Progress::new(step, &mut stops[0]);
    while let Some(op) = progress.compute(device, expert_load)? {
        if let Op::Exchange(exchange) = op {
            let input = experts_input(progress.routing, device, progress.rows);
            let (routed, mut sums) =
                ((&*input, &progress.buffers.routed), progress.sums[0].values(device, progress.rows));
            exchange.add_routed(device, team.group, routed, &mut sums, transit, &mut work.collectives)?;
        } else {
            progress.meet(op, device, &mut team, *rounds_sums, |travel| timed(&mut work.collectives, travel))?;
        }
    }
    Ok(())
}

/// The first half passes each segment before the second, which so finds its keys and states. Both end in the head's
/// input, so `finish` is called for each before the other goes on.
pub(super) fn run_halves(
    device: &Device,
    [first, second]: [(&Program, &Order); 2],
    mut team: Team,
    buffers: &mut Buffers,
    mut finish: impl FnMut(usize) -> Result<(), Error>,
) -> Result<(), Error> {
    let Buffers { expert_load, stops: [of_first, of_second], rounds_sums, work, .. } = buffers;
    let (mut waiting, mut computing) = (Progress::new(first, of_first), Progress::new(second, of_second));
    let mut next = waiting.compute(device, expert_load)?;
    while let Some(op) = next {
        waiting.meet(op, device, &mut team, *rounds_sums, |travel| {
            std::thread::scope(|scope| {
                let thread = std::thread::Builder::new().name("collective".into()).spawn_scoped(scope, travel);
                let thread = thread.map_err(|_| Error::Step("no thread could be started for its sums"))?;
                next = computing.compute(device, expert_load)?;
                timed(&mut work.collectives, || thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        std::mem::swap(&mut waiting, &mut computing);
    }
    // Both have the same stops, so the first has ended, and the second has only its last segment left.
    finish(0)?;
    computing.compute(device, expert_load)?;
    finish(1)
}

fn experts_input<'p>(routing: Option<&'p RoutingFields>, device: &Device, rows: usize) -> RefMut<'p, [f32]> {
    let input = &routing.expect("experts come after a stop with a routing").input;
    RefMut::map(input.host(device), |all| &mut all[..rows * input.shape()[0]])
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
