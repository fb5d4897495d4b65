//! The engine against transformers, with each rank on a thread of its own and real links between them.

mod batching;
mod constrained;
mod counts;
mod expert;
mod families;
mod formats;
mod frames;
mod gpu;
mod halves;
mod layouts;
mod predictors;
mod quantized;
mod recurrent;
mod reference;
mod relinking;
mod saving;
mod serving;
mod speculation;
#[path = "../../../../../tests/trained.rs"]
mod trained;

use super::progress::SKIP_ALL_REDUCE;
use super::*;
use crate::device::RankDevice;
use crate::runner::PATIENCE;
use crate::step::{Engine, Feed, Output, Want};
use pyrosome_checkpoint::{Checkpoint, DataType};
use pyrosome_comm::{ClusterKey, Group, GroupConfig, Listener, Transport};
use pyrosome_ggml::Device;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

const TOLERANCE: f32 = 2e-3;

type Divide = fn(&Model, &[u64]) -> Layout;
const SPLITS: [(&str, Divide); 2] = [("tensor", Layout::tensor), ("pipeline", Layout::pipeline)];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn tiny(name: &str) -> PathBuf {
    fixture("models").join(name)
}

fn reference<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(&format!("references/{name}.json"))).unwrap()).unwrap()
}

#[derive(Deserialize)]
struct Logits {
    tokens: Vec<u32>,
    /// By position.
    logits: Vec<(usize, Vec<f32>)>,
}

struct Trial {
    path: PathBuf,
    /// Other files for every rank but the first.
    followers_path: Option<PathBuf>,
    quantize: Option<&'static str>,
    config: RankConfig,
    transport: Transport,
    /// By rank.
    device: fn(usize) -> RankDevice,
    mixed_kernels: bool,
    skip_all_reduce: bool,
    /// The bytes that followers have sent to the leader, in all runs.
    sent: AtomicU64,
}

impl Trial {
    fn new(path: PathBuf, quantize: Option<&'static str>, divide: Divide, shares: &[u64]) -> Self {
        let model = Checkpoint::open(&path, quantize).unwrap().model().clone();
        let config = RankConfig {
            layout: divide(&model, shares),
            model,
            kv_type: KvType::F32,
            capacity: Capacity { context: 1024, pool_tokens: 0, step_tokens: 512, sequences: 128 },
            overlaps_sums: false,
        };
        Self {
            path,
            followers_path: None,
            quantize,
            config,
            transport: Transport::Shm,
            device: |_| RankDevice::open(None, 1).unwrap(),
            mixed_kernels: false,
            skip_all_reduce: false,
            sent: AtomicU64::new(0),
        }
    }

    /// Runs `work` on the leader. Also gives the bytes that each rank read, and those that it holds.
    fn measure<T: Send>(&self, work: impl FnOnce(Leader) -> T + Send) -> (T, Vec<(u64, u64)>) {
        let key = ClusterKey::generate().unwrap();
        let bind = |_| Listener::bind(Ipv4Addr::LOCALHOST.into()).unwrap();
        let listeners: Vec<_> = (0..self.config.layout.ranks()).map(bind).collect();
        let addresses: Vec<SocketAddr> = listeners.iter().map(|one| (Ipv4Addr::LOCALHOST, one.port()).into()).collect();
        let load = |rank: usize, listener: Listener| {
            SKIP_ALL_REDUCE.set(self.skip_all_reduce);
            let mut group = GroupConfig::new(rank, addresses.clone(), key.clone(), 1);
            group.transport = Some(self.transport);
            let group = Group::connect(listener, group).unwrap();
            assert!(group.links().iter().all(|link| link.transport == self.transport));
            let path = self.followers_path.as_ref().filter(|_| rank > 0).unwrap_or(&self.path);
            let checkpoint = Checkpoint::open(path, self.quantize).unwrap();
            let mut device = (self.device)(rank);
            device.kernels.extend(self.mixed_kernels.then(|| rank.to_string()));
            let loaded = Rank::load(&checkpoint, self.config.clone(), group, device).unwrap();
            ((checkpoint.bytes_read(), loaded.weight_bytes), loaded)
        };
        std::thread::scope(|scope| {
            let mut listeners = listeners.into_iter().enumerate();
            let (_, first) = listeners.next().unwrap();
            let leader = scope.spawn(|| {
                let (bytes, rank) = load(0, first);
                (work(Leader::new(rank)), bytes)
            });
            let follow = |(rank, listener)| {
                scope.spawn(move || {
                    let (bytes, mut rank) = load(rank, listener);
                    rank.follow().unwrap();
                    self.sent.fetch_add(rank.group.bytes_sent()[0], Ordering::Relaxed);
                    bytes
                })
            };
            let followers: Vec<_> = listeners.map(follow).collect();
            let (result, bytes) = leader.join().unwrap();
            (result, [bytes].into_iter().chain(followers.into_iter().map(|one| one.join().unwrap())).collect())
        })
    }

    fn run<T: Send>(&self, work: impl FnOnce(Leader) -> T + Send) -> T {
        self.measure(work).0
    }

    /// The worst relative error over the reference's positions, which come from prefills and from cached decoding.
    fn error(&self, reference: &Logits) -> f32 {
        self.run(|mut engine| {
            let (mut fed, mut worst) = (0, 0f32);
            for (position, expected) in &reference.logits {
                let most = engine.limits().step_tokens;
                while position - fed >= most {
                    feed(&mut engine, fed, &reference.tokens[fed..fed + most], Want::Nothing);
                    fed += most;
                }
                let output = feed(&mut engine, fed, &reference.tokens[fed..=*position], Want::Logits);
                worst = worst.max(relative_error(&output, expected));
                fed = position + 1;
            }
            worst
        })
    }
}

fn step(engine: &mut impl Engine, feeds: Vec<Feed>) -> Vec<Output> {
    for feed in &feeds {
        assert!(engine.reserve(feed.sequence, feed.position + feed.tokens.len()));
    }
    engine.submit(feeds).unwrap();
    engine.poll(PATIENCE).unwrap().unwrap()
}

fn feed(engine: &mut Leader, position: usize, tokens: &[u32], want: Want) -> Output {
    step(engine, vec![Feed::new(1, position, tokens.to_vec(), want)]).remove(0)
}

/// The largest difference, over the largest expected value.
fn relative_error(output: &Output, expected: &[f32]) -> f32 {
    let (Output::Logits(values) | Output::Hidden(values)) = output else { panic!("{output:?}") };
    assert_eq!(values.len(), expected.len());
    assert!(values.iter().all(|value| value.is_finite()));
    let difference = values.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    difference / expected.iter().map(|value| value.abs()).fold(0.0, f32::max)
}

/// Copies a one-file F32 checkpoint, with each tensor replaced by the type and bytes that `change` gives.
fn rewrite(from: &Path, to: &Path, change: impl Fn(&str, &[f32]) -> (&'static str, Vec<u8>)) {
    std::fs::copy(from.join("config.json"), to.join("config.json")).unwrap();
    let file = std::fs::read(from.join("model.safetensors")).unwrap();
    let (header, data) = file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let mut table: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(header).unwrap();
    table.remove("__metadata__");
    let mut body = Vec::new();
    for (name, entry) in &mut table {
        let [start, end] = [0, 1].map(|index| entry["data_offsets"][index].as_u64().unwrap() as usize);
        let values: Vec<f32> = data[start..end].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let (dtype, bytes) = change(name, &values);
        (entry["dtype"], entry["data_offsets"]) = (dtype.into(), [body.len(), body.len() + bytes.len()].into());
        body.extend(bytes);
    }
    let header = serde_json::to_vec(&table).unwrap();
    std::fs::write(to.join("model.safetensors"), [&(header.len() as u64).to_le_bytes()[..], &header, &body].concat())
        .unwrap();
}
