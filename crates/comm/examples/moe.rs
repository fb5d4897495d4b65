//! A mixture-of-experts layer on three ranks, checked against the same layer in one piece.
//!
//! The ranks are threads here. As processes, they would tell each other their addresses and run the same `layer`.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use bytemuck::{cast_slice, cast_slice_mut};
use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};
use pyrosome_comm::{ClusterKey, Error, Group, GroupConfig, Listener};

const TOKENS_PER_RANK: [usize; 3] = [5, 0, 12];
const EXPERTS: usize = 10;
const HIDDEN: usize = 96;
const TOP_K: usize = 2;
const GATES: [f32; TOP_K] = [0.75, 0.25];

fn expert(number: usize, value: f32) -> f32 {
    (value * (number + 1) as f32).tanh()
}

fn layer(group: &mut Group, tokens: &[f32], experts: &[i32], weights: &[f32]) -> Result<Vec<f32>, Error> {
    let placement = Placement::even(EXPERTS, group.size())?;
    let layout = Layout::Expanded { alignment: 1 };
    let routing = Routing { placement: &placement, experts, weights: Some(weights), top_k: TOP_K, layout };

    let mut dispatch = ep::dispatch(group, &routing, Rows::plain(cast_slice(tokens), HIDDEN * size_of::<f32>()))?;
    let mut rows = vec![0.0; dispatch.handle(group)?.rows() * HIDDEN];
    let handle = dispatch.receive(group, RowsMut::plain(cast_slice_mut(&mut rows)))?;

    for (local, number) in placement.experts_of(group.rank()).into_iter().enumerate() {
        let (start, count) = (handle.expert_starts()[local] as usize, handle.expert_counts()[local] as usize);
        rows[start * HIDDEN..][..count * HIDDEN].iter_mut().for_each(|value| *value = expert(number, *value));
    }

    let sum = Sum { weights: Weights::Dispatched, ..Sum::new(Element::F32, HIDDEN) };
    let mut output = vec![0.0; tokens.len()];
    ep::combine(group, &handle, sum, cast_slice(&rows))?.receive(group, &[], cast_slice_mut(&mut output))?;
    Ok(output)
}

fn run_rank(mut group: Group) -> Result<(), Error> {
    let (rank, count) = (group.rank(), TOKENS_PER_RANK[group.rank()]);
    let tokens: Vec<_> = (0..count * HIDDEN).map(|index| ((index + rank) as f32).sin()).collect();
    let experts: Vec<_> = (0..count * TOP_K).map(|pair| ((3 * pair + rank) % EXPERTS) as i32).collect();
    let output = layer(&mut group, &tokens, &experts, &GATES.repeat(count))?;

    for (index, (&value, found)) in tokens.iter().zip(output).enumerate() {
        let chosen = &experts[index / HIDDEN * TOP_K..];
        let dense: f32 = GATES.iter().zip(chosen).map(|(gate, &number)| gate * expert(number as usize, value)).sum();
        assert!((found - dense).abs() < 1e-6, "{found} is not {dense}");
    }
    let links: Vec<_> = group.links().iter().map(|link| link.transport.to_string()).collect();
    println!("rank {rank}: {count} tokens match the dense layer, over {}", links.join(" and "));
    Ok(())
}

fn main() -> Result<(), Error> {
    let (ip, key) = (Ipv4Addr::LOCALHOST.into(), ClusterKey::generate()?);
    let listeners = TOKENS_PER_RANK.iter().map(|_| Listener::bind(ip)).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = listeners.iter().map(|listener| SocketAddr::new(ip, listener.port())).collect();
    let start = |(rank, listener)| {
        let config = GroupConfig::new(rank, addresses.clone(), key.clone(), 1);
        thread::spawn(move || run_rank(Group::connect(listener, config)?))
    };
    let threads: Vec<_> = listeners.into_iter().enumerate().map(start).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
}

#[test]
fn the_layer_matches_the_dense_one() {
    main().unwrap();
}
