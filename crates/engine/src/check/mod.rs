//! Known answers, which a device must reproduce before it takes a rank.
//!
//! They come from transformers and from scalar arithmetic, and never from the engine. A faulty device may also crash
//! or hang, so all of this runs in a child process.

mod draws;
mod logits;
mod models;
mod products;
mod speed;
#[cfg(test)]
mod tests;

pub use speed::{Speeds, Timing};

use crate::device::RankDevice;
use crate::{Error, GpuSetup, KvType};
use models::{HEAD_128, MODELS, TinyModel};
use pyrosome_checkpoint::{DataType, Model};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Errors are the largest difference in a row, over the row's largest expected value. The README has the figures
/// that these rest on.
const LOGITS_TOLERANCE: f32 = 0.1;
const PRODUCT_TOLERANCE: f32 = 0.03;
/// AMX is set up for each thread. Models run on one, since threads that spin after each of their many small operations
/// take twenty times as long on a busy machine.
const PRODUCT_THREADS: usize = 2;
/// What a node proves at its start: a float type, and one quantized type of each kind of kernel.
const BASIC_TYPES: [&str; 4] = ["F16", "Q8_0", "Q4_0", "Q4_K"];

/// One computation with a known answer. Its name is how it travels and is stored.
#[derive(Clone, Copy)]
pub struct Case(CaseKind);

#[derive(Clone, Copy)]
enum CaseKind {
    Logits(&'static TinyModel, KvType),
    Draws,
    Products(DataType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Wrong,
    Crashed,
    Hung,
    /// Something kept the device from trying, such as a lack of memory.
    NotRun,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub case: String,
    pub verdict: Verdict,
    /// `None` if there was no answer, or it was not a number.
    pub error: Option<f32>,
    pub tolerance: f32,
    /// Where the error was largest, or why there was no answer.
    pub detail: String,
    /// The operations that a GPU left to the CPU, and so has not proved.
    pub on_cpu: Vec<String>,
}

/// The largest error so far, and where it was.
#[derive(Debug, Default)]
struct Worst {
    error: f32,
    place: String,
}

impl Worst {
    fn compare(&mut self, values: &[f32], expected: &[f32], place: impl FnOnce() -> String) {
        let is_sound = values.len() == expected.len() && values.iter().all(|value| value.is_finite());
        let difference = values.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        let error = if is_sound { difference / largest_magnitude(expected) } else { f32::INFINITY };
        if error > self.error {
            *self = Self { error, place: place() };
        }
    }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().map(|value| value.abs()).fold(0.0, f32::max)
}

fn weight_types() -> impl Iterator<Item = DataType> {
    (0..=u8::MAX).filter_map(|id| DataType::from_id(id.into())).filter(|data_type| !data_type.is_integer())
}

/// Opens a device anew. It keeps its weights for life, so each case has its own.
fn open(gpu: Option<&str>, threads: usize) -> Result<RankDevice, Error> {
    let gpu = gpu.map(|name| GpuSetup { name: name.to_owned(), ram_expert_layers: 0..0 });
    Ok(RankDevice::open(gpu.as_ref(), threads)?)
}

impl Case {
    pub fn all() -> Vec<Self> {
        let logits = MODELS.iter().map(|model| CaseKind::Logits(model, KvType::F16));
        let others = [CaseKind::Logits(&HEAD_128, KvType::Q8_0), CaseKind::Draws];
        logits.chain(others).chain(weight_types().map(CaseKind::Products)).map(Self).collect()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|case| case.to_string() == name)
    }

    /// What every device must pass, whatever it is to run.
    pub fn basic() -> Vec<Self> {
        let types = weight_types().filter(|data_type| BASIC_TYPES.contains(&data_type.to_string().as_str()));
        let others = [CaseKind::Logits(&HEAD_128, KvType::F16), CaseKind::Draws];
        types.map(CaseKind::Products).chain(others).map(Self).collect()
    }

    /// Those and the ones for this model's types of weights, family, head size and cache.
    pub fn for_model(model: &Model, kv_type: KvType) -> Vec<Self> {
        let basic: Vec<String> = Self::basic().iter().map(Self::to_string).collect();
        let holds = |data_type| {
            model.tensors.values().any(|tensor| tensor.held == data_type)
                || model.libllama.as_ref().is_some_and(|libllama| libllama.types.contains(&data_type))
        };
        let applies = |case: &Self| match case.0 {
            CaseKind::Logits(_, KvType::Q8_0) => kv_type == KvType::Q8_0,
            CaseKind::Logits(tiny, _) => tiny.stands_for(model),
            CaseKind::Draws => true,
            CaseKind::Products(data_type) => holds(data_type),
        };
        Self::all().into_iter().filter(|case| applies(case) || basic.contains(&case.to_string())).collect()
    }

    fn tolerance(self) -> f32 {
        match self.0 {
            CaseKind::Logits(..) => LOGITS_TOLERANCE,
            CaseKind::Draws => 0.0,
            CaseKind::Products(_) => PRODUCT_TOLERANCE,
        }
    }

    /// Asks the GPU of this name, or else the CPU.
    pub fn run(self, gpu: Option<&str>) -> Outcome {
        let threads = if matches!(self.0, CaseKind::Products(_)) { PRODUCT_THREADS } else { 1 };
        match open(gpu, threads) {
            Ok(device) => self.run_on(device),
            Err(error) => Outcome::unanswered(&self.to_string(), Verdict::NotRun, error.to_string()),
        }
    }

    fn run_on(self, device: RankDevice) -> Outcome {
        let handle = device.handle.clone();
        let worst = match self.0 {
            CaseKind::Logits(model, kv_type) => logits::compare(model, device, kv_type, &model.reference()),
            CaseKind::Draws => {
                HEAD_128.load(device, KvType::F16).and_then(|engine| draws::compare(engine, &HEAD_128.reference()))
            }
            CaseKind::Products(data_type) => products::Problem::new(data_type).compare(&handle),
        };
        Outcome { on_cpu: handle.fallbacks(), ..self.judge(worst) }
    }

    fn judge(self, worst: Result<Worst, Error>) -> Outcome {
        use pyrosome_ggml::Error::{ComputeMemory, GpuMemory, OutOfMemory};
        match worst {
            Ok(Worst { error, place }) => {
                let verdict = if error <= self.tolerance() { Verdict::Passed } else { Verdict::Wrong };
                Outcome {
                    error: error.is_finite().then_some(error),
                    ..Outcome::unanswered(&self.to_string(), verdict, place)
                }
            }
            Err(error @ Error::Ggml(GpuMemory { .. } | OutOfMemory { .. } | ComputeMemory)) => {
                Outcome::unanswered(&self.to_string(), Verdict::NotRun, error.to_string())
            }
            Err(error) => Outcome::unanswered(&self.to_string(), Verdict::Crashed, error.to_string()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            CaseKind::Logits(model, KvType::F16) => write!(formatter, "{} logits", model.name),
            CaseKind::Logits(_, kv_type) => write!(formatter, "{kv_type} cache"),
            CaseKind::Draws => formatter.write_str("sampling"),
            CaseKind::Products(data_type) => write!(formatter, "{data_type} products"),
        }
    }
}

impl Outcome {
    pub fn unanswered(case: &str, verdict: Verdict, detail: String) -> Self {
        let tolerance = Case::named(case).map_or(0.0, Case::tolerance);
        Self { case: case.to_owned(), verdict, error: None, tolerance, detail, on_cpu: Vec::new() }
    }

    /// Whether another type of cache would do without this case.
    pub fn is_about_the_cache(&self) -> bool {
        matches!(Case::named(&self.case), Some(Case(CaseKind::Logits(_, KvType::Q8_0))))
    }

    /// Whether the device itself is at fault.
    pub fn is_failure(&self) -> bool {
        !matches!(self.verdict, Verdict::Passed | Verdict::NotRun)
    }
}

/// Worded to follow the device's name.
impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, detail, tolerance, .. } = self;
        match (self.verdict, self.error) {
            (Verdict::Passed, _) => write!(formatter, "passed the check of {case}"),
            (Verdict::Wrong, Some(error)) => write!(
                formatter,
                "gave a wrong answer for {case} (an error of {error:.2} {detail}, and the limit is {tolerance})"
            ),
            (Verdict::Wrong, None) => write!(formatter, "gave a wrong answer for {case} (not a number {detail})"),
            (Verdict::Crashed, _) => write!(formatter, "crashed in the check of {case} ({detail})"),
            (Verdict::Hung, _) => write!(formatter, "hung in the check of {case} ({detail})"),
            (Verdict::NotRun, _) => write!(formatter, "could not run the check of {case} ({detail})"),
        }
    }
}
