//! How fast this machine runs the engine's own kernels, timed on feed-forward blocks of Q8_0 weights.
//!
//! Each figure is the best of several rounds, since a neighbour can only slow a round down. Within a round it is
//! the mean of runs short enough that most fall between two interruptions, without those that did not.

use pyrosome_checkpoint::DataType;
use pyrosome_ggml::{Builder, Device, Error, Graph, Input, Kind, Segment, Tensor, Usage};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// Hidden sizes, each with the cores that it keeps busy for long enough between two of ggml's barriers.
const WIDTHS: [(usize, usize); 4] = [(4096, 48), (2048, 8), (1024, 1), (256, 1)];
/// More than the caches of any processor can hold.
const MOST_BYTES: u64 = 1 << 30;
const PROMPT_TOKENS: usize = 32;
/// A GPU needs more to be busy.
const GPU_PROMPT_TOKENS: usize = 128;
/// A GPU that takes this long for a block's prompt is busy enough, and gets no wider one.
const GPU_BUSY_S: f64 = 0.01;
const PIECE_ROWS: usize = 64;
const SMALL_TRIALS: usize = 16;
/// A run that takes this many times the median lost its core to a neighbour.
const INTERRUPTED: u32 = 3;

const FILL_TIME: Duration = Duration::from_millis(250);
const STREAM_TIME: Duration = Duration::from_millis(30);
const PROMPT_TIME: Duration = Duration::from_millis(10);
/// No round starts later than this.
const LAST_START: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// How fast decoding streams weights from memory.
    pub bytes_per_s: f64,
    /// The same on all the cores that this process may use. Nodes that share those cores share this too.
    pub pool_bytes_per_s: f64,
    /// Operations per second in a prompt's matrix products.
    pub flops: f64,
    /// What a graph segment costs when it has next to nothing to compute, and nothing is in the caches.
    pub segment_s: f64,
    /// What a GPU's round trip costs beyond `segment_s`. Zero on a CPU.
    pub wait_s: f64,
}

/// Takes about 0.6 s, and about `memory_limit` bytes at most. ggml may abort, so call it in a child process.
///
/// Nodes on one host must take turns: measured at once, each would see only its part of the memory's bandwidth.
pub fn measure(threads: usize, memory_limit: u64) -> Result<Measurement, String> {
    rounds(threads, (memory_limit / 4 * 3).min(MOST_BYTES) as usize).map_err(|error| error.to_string())
}

/// The same for a GPU, by its name. Its driver may first take many seconds to compile kernels.
pub fn measure_gpu(name: &str, memory_limit: u64) -> Result<Measurement, String> {
    let bytes = (memory_limit / 2).min(MOST_BYTES) as usize;
    Device::gpu(name, 1).and_then(|device| gpu_rounds(&device, bytes)).map_err(|error| error.to_string())
}

fn gpu_rounds(device: &Device, bytes: usize) -> Result<Measurement, Error> {
    let mut hidden = 0;
    for (wider, _) in WIDTHS.into_iter().rev() {
        if hidden > 0 && 2 * Block::bytes(wider) > bytes {
            break;
        }
        hidden = wider;
        let mut prompt = Trials::new(vec![Trial::new(fill(device, hidden, 0)?.first(), hidden, GPU_PROMPT_TOKENS)]);
        (0..2).try_for_each(|_| round(device, &mut [&mut prompt], Duration::ZERO))?;
        if prompt.best_s > GPU_BUSY_S {
            break;
        }
    }
    time(device, None, hidden, bytes, GPU_PROMPT_TOKENS)
}

fn rounds(threads: usize, bytes: usize) -> Result<Measurement, Error> {
    let cores = std::thread::available_parallelism().map_or(threads, usize::from);
    let device = Device::cpu(threads)?;
    let all_cores = if cores > threads { Device::cpu(cores).ok() } else { None };
    let suits = |&(hidden, least_cores): &(usize, usize)| cores >= least_cores && 2 * Block::bytes(hidden) <= bytes;
    let (hidden, _) = WIDTHS.into_iter().find(suits).unwrap_or(WIDTHS[WIDTHS.len() - 1]);
    time(&device, all_cores.as_ref(), hidden, bytes, PROMPT_TOKENS)
}

fn time(
    device: &Device,
    all_cores: Option<&Device>,
    hidden: usize,
    bytes: usize,
    tokens: usize,
) -> Result<Measurement, Error> {
    let mut start = Instant::now();
    let blocks = fill(device, hidden, bytes)?;

    // Taking the blocks in turn evicts each from the caches before it is read again.
    let stream = || Trials::new(blocks.iter().map(|block| Trial::new(Some(block), hidden, 1)).collect());
    let (mut own, mut pool) = (stream(), stream());
    let mut prompt = Trials::new(vec![Trial::new(Some(&blocks[0]), hidden, tokens)]);
    let mut segment = Trials::new((0..SMALL_TRIALS).map(|_| Trial::new(None, hidden, 1)).collect());
    if device.is_gpu() {
        // The first run of a kernel compiles it.
        round(device, &mut [&mut own, &mut segment, &mut prompt], Duration::ZERO)?;
        start = Instant::now();
    }
    loop {
        // As in a real step, small operations follow weights that have just flushed the caches.
        round(device, &mut [&mut own, &mut segment], STREAM_TIME)?;
        round(device, &mut [&mut prompt], PROMPT_TIME)?;
        if let Some(device) = all_cores {
            pool.next = own.next;
            round(device, &mut [&mut pool], STREAM_TIME)?;
            own.next = pool.next;
        }
        if start.elapsed() > LAST_START {
            break;
        }
    }
    Ok(Measurement {
        bytes_per_s: Block::bytes(hidden) as f64 / own.best_s,
        pool_bytes_per_s: Block::bytes(hidden) as f64 / pool.best_s.min(own.best_s),
        flops: (2 * Block::values(hidden) * tokens) as f64 / prompt.best_s,
        segment_s: segment.best_s,
        wait_s: 0.0,
    })
}

fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index % 251) as f32 / 251.0 - 0.5).collect()
}

/// A SwiGLU block whose inner width is twice its hidden size.
struct Block {
    gate_up: Tensor,
    down: Tensor,
}

impl Block {
    fn values(hidden: usize) -> usize {
        6 * hidden * hidden
    }

    fn bytes(hidden: usize) -> usize {
        DataType::Q8_0.bytes(Self::values(hidden))
    }
}

/// At least one block, and as many as `bytes` and the time allow.
fn fill(device: &Device, hidden: usize, bytes: usize) -> Result<Vec<Block>, Error> {
    let start = Instant::now();
    let mut piece = Vec::new();
    Kind::Q8_0.encode(&values(hidden * PIECE_ROWS), hidden, &mut piece);
    let matrix = |columns: usize, rows: usize| {
        let matrix = device.weight(Kind::Q8_0, [columns, rows, 1], Usage::Matrix)?;
        let mut upload = matrix.upload();
        (0..matrix.bytes() / piece.len()).for_each(|_| upload.push(&piece));
        upload.finish();
        Ok(matrix)
    };
    let mut blocks = Vec::new();
    loop {
        blocks.push(Block { gate_up: matrix(hidden, 4 * hidden)?, down: matrix(2 * hidden, hidden)? });
        if (blocks.len() + 1) * Block::bytes(hidden) > bytes || start.elapsed() > FILL_TIME {
            return Ok(blocks);
        }
    }
}

struct Trial {
    graph: Graph,
    segment: Segment,
    input: Input,
    states: Vec<f32>,
}

impl Trial {
    /// Without a block, only the small operations around its matrix products remain.
    fn new(block: Option<&Block>, hidden: usize, tokens: usize) -> Self {
        let builder = Builder::default();
        let (input, states) = builder.input([hidden, tokens, 1]);
        let normed = states.rms_norm(1e-6) * states;
        let branch = block.map_or(normed.swiglu(states), |Block { gate_up, down }| {
            let both = normed.project(gate_up);
            both.slice(0, 0..2 * hidden).swiglu(both.slice(0, 2 * hidden..4 * hidden)).project(down)
        });
        builder.output(states + branch);
        Self { segment: builder.cut(), graph: builder.finish(), input, states: values(hidden * tokens) }
    }
}

/// Trials of one size, which run in turn.
struct Trials {
    trials: Vec<Trial>,
    next: usize,
    times: Vec<Duration>,
    best_s: f64,
}

impl Trials {
    fn new(trials: Vec<Trial>) -> Self {
        Self { trials, next: 0, times: Vec::new(), best_s: f64::MAX }
    }

    fn run_next(&mut self, device: &Device) -> Result<(), Error> {
        let (Trial { graph, segment, input, states }, start) = (&self.trials[self.next], Instant::now());
        graph.run(device, *segment, &[(*input, bytemuck::cast_slice(states))])?;
        self.times.push(start.elapsed().max(Duration::from_nanos(1)));
        self.next = (self.next + 1) % self.trials.len();
        Ok(())
    }

    fn end_round(&mut self) {
        let mut times = std::mem::take(&mut self.times);
        times.sort();
        let longest = times[(times.len() - 1) / 2] * INTERRUPTED;
        times.retain(|&time| time <= longest);
        self.best_s = self.best_s.min(times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64);
    }
}

/// Alternates between `kinds` until `time` is up.
fn round(device: &Device, kinds: &mut [&mut Trials], time: Duration) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        kinds.iter_mut().try_for_each(|trials| trials.run_next(device))?;
        if start.elapsed() > time {
            kinds.iter_mut().for_each(|trials| trials.end_round());
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_memory_limit_gives_finite_figures_and_is_kept() {
        for limit in [0, 64 << 20] {
            let Measurement { bytes_per_s, pool_bytes_per_s, flops, segment_s, .. } = measure(1, limit).unwrap();
            assert!([bytes_per_s, flops, segment_s].iter().all(|figure| figure.is_normal() && *figure > 0.0));
            assert!(pool_bytes_per_s >= bytes_per_s && segment_s < 1.0);
        }
        let blocks = fill(&Device::cpu(1).unwrap(), 256, 3 << 20).unwrap();
        assert!(blocks.iter().map(|block| block.gate_up.bytes() + block.down.bytes()).sum::<usize>() <= 3 << 20);
        assert!(measure(0, 1 << 20).unwrap_err().contains("--threads"));
        assert!(gpu_rounds(&Device::simulated_gpu(&[]).unwrap(), 3 << 20).unwrap().flops.is_normal());
        assert!(measure_gpu("CUDA99", 1 << 20).unwrap_err().contains("CUDA99"));
    }
}
