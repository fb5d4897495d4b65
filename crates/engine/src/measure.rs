//! How fast this machine runs the engine's own kernels.
//!
//! A neighbour can only slow a run down, so each figure is the best of several short ones.

use pyrosome_checkpoint::DataType;
use pyrosome_ggml::{Builder, Device, Error, Graph, Input, Kind, Segment, Tensor, Usage};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const COLUMNS: usize = 2048;
const MOST_ROWS: usize = 2048;
const LEAST_ROWS: usize = 64;
/// Matrices timed together: a run short enough to fall between two interruptions.
const MATRICES_PER_RUN: usize = 4;
/// More than the caches of any processor can hold.
const MOST_BYTES: u64 = 1 << 30;
const PROMPT_TOKENS: usize = 64;

const FILL_TIME: Duration = Duration::from_millis(150);
const STREAM_TIME: Duration = Duration::from_millis(200);
const PROMPT_TIME: Duration = Duration::from_millis(80);
const SEGMENT_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// How fast decoding streams weights from memory.
    pub bytes_per_s: f64,
    /// Operations per second in a prompt's matrix products.
    pub flops: f64,
    /// What a graph segment costs when it has next to nothing to compute.
    pub segment_s: f64,
}

/// Takes about half a second, and about `memory_limit` bytes at most. ggml may abort, so call it in a child process.
pub fn measure(threads: usize, memory_limit: u64) -> Result<Measurement, String> {
    let measured = || -> Result<Measurement, Error> {
        let device = Device::cpu(threads)?;
        let matrices = fill(&device, (memory_limit / 4 * 3).min(MOST_BYTES) as usize)?;
        let bytes: usize = matrices.iter().map(Tensor::bytes).sum();
        let rows = matrices[0].bytes() / matrices[0].row_bytes();
        // Taking the runs in turn evicts each one's matrices from the caches before they are read again.
        let stream: Vec<_> = matrices.chunks(MATRICES_PER_RUN).map(|run| Trial::products(run, 1)).collect();
        let prompt = Trial::products(&matrices[..1], PROMPT_TOKENS);
        Ok(Measurement {
            bytes_per_s: bytes as f64 / best_seconds(&device, &stream, STREAM_TIME)?,
            flops: (2 * COLUMNS * rows * PROMPT_TOKENS) as f64 / best_seconds(&device, &[prompt], PROMPT_TIME)?,
            segment_s: best_seconds(&device, &[Trial::small_operations()], SEGMENT_TIME)?,
        })
    };
    measured().map_err(|error| error.to_string())
}

fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index % 251) as f32 / 251.0 - 0.5).collect()
}

/// Q8_0 matrices: at least one, and as many as `bytes` and the time allow.
fn fill(device: &Device, bytes: usize) -> Result<Vec<Tensor>, Error> {
    let start = Instant::now();
    let kind = Kind::from_id(DataType::Q8_0.id()).expect("ggml has Q8_0");
    let mut piece = Vec::new();
    kind.encode(&values(COLUMNS * LEAST_ROWS), COLUMNS, &mut piece);
    let pieces = (bytes / 2 / piece.len()).clamp(1, MOST_ROWS / LEAST_ROWS);
    let mut matrices = Vec::new();
    loop {
        let matrix = device.weight(kind, [COLUMNS, pieces * LEAST_ROWS, 1], Usage::Matrix)?;
        let mut upload = matrix.upload();
        (0..pieces).for_each(|_| upload.push(&piece));
        upload.finish();
        matrices.push(matrix);
        if (matrices.len() + 1) * pieces * piece.len() > bytes || start.elapsed() > FILL_TIME {
            return Ok(matrices);
        }
    }
}

struct Trial {
    graph: Graph,
    segment: Segment,
    input: Input,
    values: Vec<f32>,
}

impl Trial {
    fn products(matrices: &[Tensor], tokens: usize) -> Self {
        let builder = Builder::default();
        let (input, states) = builder.input([COLUMNS, tokens, 1]);
        for matrix in matrices {
            builder.output(states.project(matrix));
        }
        Self { segment: builder.cut(), graph: builder.finish(), input, values: values(COLUMNS * tokens) }
    }

    /// What half a layer does besides its matrix products.
    fn small_operations() -> Self {
        let builder = Builder::default();
        let (input, states) = builder.input([COLUMNS, 1, 1]);
        let normed = states.rms_norm(1e-6) * states;
        builder.output(normed.swiglu(states).scale(0.5) + states);
        Self { segment: builder.cut(), graph: builder.finish(), input, values: values(COLUMNS) }
    }
}

/// Runs the trials in turn until `time` is up, and sums each one's best time. The last trials may not get a turn.
fn best_seconds(device: &Device, trials: &[Trial], time: Duration) -> Result<f64, Error> {
    let (start, mut best) = (Instant::now(), vec![Duration::MAX; trials.len()]);
    let mut turns = 0;
    while turns == 0 || start.elapsed() < time {
        let index = turns % trials.len();
        let (Trial { graph, segment, input, values }, began) = (&trials[index], Instant::now());
        graph.run(device, *segment, &[(*input, bytemuck::cast_slice(values))])?;
        best[index] = best[index].min(began.elapsed().max(Duration::from_nanos(1)));
        turns += 1;
    }
    let timed = &best[..turns.min(trials.len())];
    Ok(timed.iter().sum::<Duration>().as_secs_f64() * trials.len() as f64 / timed.len() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_memory_limit_gives_finite_figures_and_is_kept() {
        for limit in [0, 64 << 20] {
            let Measurement { bytes_per_s, flops, segment_s } = measure(1, limit).unwrap();
            assert!([bytes_per_s, flops, segment_s].iter().all(|figure| figure.is_normal() && *figure > 0.0));
        }
        let device = Device::cpu(1).unwrap();
        assert!(fill(&device, 3 << 20).unwrap().iter().map(Tensor::bytes).sum::<usize>() <= 3 << 20);
        assert!(measure(0, 1 << 20).unwrap_err().contains("--threads"));
    }
}
