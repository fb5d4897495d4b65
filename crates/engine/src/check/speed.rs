//! Both engines' speed on a tiny model. Its weights cost next to nothing, so this shows what a step costs besides.

use super::models::{Embedded, HEAD_64, Q4_K_LLAMA};
use crate::device::RankDevice;
use crate::llama::{Decoder, Share};
use crate::scheduler::Scheduler;
use crate::step::Engine;
use crate::{Error, KvType, RankConfig, Request, Sampling};
use pyrosome_checkpoint::capacity::GRANULE;
use pyrosome_checkpoint::{Capacity, Disk, Layout};
use pyrosome_comm::Group;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const STREAMS: usize = 32;
const PROMPT_TOKENS: usize = 256;
/// Streams start with so many tokens, and each with one more than the last.
const SHORT_PROMPT_TOKENS: usize = 4;
const ANSWER_TOKENS: usize = 32;
/// The best run counts. A slow device gets fewer, but two at least, since the first warms it up.
const MOST_RUNS: usize = 5;
const ENOUGH_TIME: Duration = Duration::from_millis(300);
const CAPACITY: Capacity =
    Capacity { context: 512, pool_tokens: STREAMS * GRANULE, step_tokens: 512, sequences: STREAMS };

/// One engine on one model.
#[derive(Clone, Copy)]
pub struct Timing {
    pub model: &'static str,
    pub engine: &'static str,
    file: Embedded,
}

/// In tokens per second, of all streams together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speeds {
    pub prefill: f64,
    pub decode: f64,
    pub decode_32_streams: f64,
}

impl Timing {
    pub fn all() -> Vec<Self> {
        let models = [("dense Q4_K_M", Q4_K_LLAMA), ("experts F32", HEAD_64.files)];
        models
            .into_iter()
            .flat_map(|(model, file)| ["native", "libllama"].map(|engine| Self { model, engine, file }))
            .collect()
    }

    /// Times the GPU of this name, or else one thread of the CPU.
    pub fn run(self, gpu: Option<&str>) -> Result<Speeds, String> {
        let speeds = super::open(gpu, 1).and_then(|device| match self.engine {
            "native" => self.file.load(device, KvType::F16, CAPACITY).and_then(measure),
            _ => load_in_libllama(self.file, &device).and_then(measure),
        });
        speeds.map_err(|error| error.to_string())
    }
}

fn load_in_libllama(file: Embedded, device: &RankDevice) -> Result<Decoder, Error> {
    // libllama reads only from a path.
    let copy = tempfile::NamedTempFile::new().map_err(Error::TemporaryFile)?;
    std::fs::write(&copy, file.0[0].1).map_err(Error::TemporaryFile)?;
    let model = file.open()?.model().clone().for_libllama(&Disk, copy.path())?;
    let config = RankConfig {
        layout: Layout::pipeline(&model, &[1]),
        model,
        kv_type: KvType::F16,
        capacity: CAPACITY,
        overlaps_sums: false,
    };
    let share = Share::agree(&config, Group::solo(), &device.handle, device.meter.clone())?;
    Ok(Decoder::new(share.lead(copy.path(), &device.handle, 1, Box::new(drop))?))
}

fn measure(engine: impl Engine) -> Result<Speeds, Error> {
    let mut bench = Bench { scheduler: Scheduler::new(engine), requests: 0 };
    Ok(Speeds {
        prefill: best_of(|| bench.prefill())?,
        decode: best_of(|| bench.decode(1))?,
        decode_32_streams: best_of(|| bench.decode(STREAMS))?,
    })
}

fn best_of(mut run: impl FnMut() -> Result<f64, Error>) -> Result<f64, Error> {
    let (start, mut best) = (Instant::now(), run()?);
    for _ in 1..MOST_RUNS {
        best = best.max(run()?);
        if start.elapsed() > ENOUGH_TIME {
            break;
        }
    }
    Ok(best)
}

struct Bench<E> {
    scheduler: Scheduler<E>,
    requests: u64,
}

impl<E: Engine> Bench<E> {
    fn add(&mut self, prompt_tokens: usize, max_tokens: usize) -> Result<(), Error> {
        self.requests += 1;
        // Every tiny model has the tokens below 256.
        let prompt = (0..prompt_tokens as u64).map(|index| u32::from((index + 7 * self.requests) as u8)).collect();
        let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
        let request = Request { cache_prompt: false, ..Request::new(prompt, max_tokens, Vec::new(), greedy) };
        self.scheduler.add(self.requests, request).map_err(|_| Error::Step("its request is not valid"))
    }

    /// Gives how many tokens the step drew.
    fn step(&mut self) -> Result<usize, Error> {
        let events = self.scheduler.advance(Duration::ZERO)?;
        events.iter().all(|(_, event)| event.is_ok()).then_some(events.len()).ok_or(Error::NotFinite)
    }

    fn prefill(&mut self) -> Result<f64, Error> {
        self.add(PROMPT_TOKENS, 1)?;
        let start = Instant::now();
        while !self.scheduler.is_idle() {
            self.step()?;
        }
        Ok(PROMPT_TOKENS as f64 / start.elapsed().as_secs_f64())
    }

    /// Only the steps count in which every stream decodes, which leaves out the first in which all have a token.
    fn decode(&mut self, streams: usize) -> Result<f64, Error> {
        (0..streams).try_for_each(|stream| self.add(SHORT_PROMPT_TOKENS + stream, ANSWER_TOKENS))?;
        let mut full_steps = Vec::new();
        while !self.scheduler.is_idle() {
            if self.step()? == streams {
                full_steps.push(Instant::now());
            }
        }
        let [first, .., last] = full_steps[..] else { return Err(Error::Step("the streams never shared one")) };
        Ok((streams * (full_steps.len() - 1)) as f64 / (last - first).as_secs_f64())
    }
}
