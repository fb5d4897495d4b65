//! What `pyrosome check` finds: every case and both engines' speed, on each device of this machine.

use super::checker::Checker;
use super::gpus::{CPU, DeviceList};
use super::hardware::{names, remedy};
use pyrosome_engine::check::{Case, Outcome, Speeds, Timing, Verdict};
use serde::Serialize;

/// A device that is yet to be checked.
pub struct DeviceCheck {
    pub name: String,
    description: String,
    back_end: String,
    memory_bytes: Option<u64>,
}

#[derive(Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    pub name: String,
    pub description: String,
    pub back_end: String,
    pub memory_bytes: Option<u64>,
    pub passed: bool,
    /// What to do about its first failure.
    pub fix: Option<String>,
    pub cases: Vec<Outcome>,
    pub speeds: Vec<EngineSpeeds>,
}

#[derive(Serialize)]
#[non_exhaustive]
pub struct EngineSpeeds {
    pub model: &'static str,
    pub engine: &'static str,
    pub tokens_per_s: Option<Speeds>,
    /// Why it was not timed.
    pub error: Option<String>,
}

impl DeviceCheck {
    /// The devices that `serve --device` would choose by these names, and why the GPUs cannot be listed, if so.
    pub async fn find(names: &[String]) -> Result<(Vec<Self>, Option<String>), String> {
        let DeviceList { gpus, cpu, error, .. } = DeviceList::named(names, None).await?;
        let device = |name, description, back_end, memory_bytes| Self { name, description, back_end, memory_bytes };
        let own = || device(CPU.to_owned(), pyrosome_probe::cores().brand, CPU.to_owned(), None);
        let gpus = gpus.into_iter().filter(|gpu| gpu.is_chosen).map(|gpu| gpu.listed);
        let gpus = gpus.map(|gpu| device(gpu.name, gpu.description, gpu.back_end, gpu.memory_bytes));
        Ok(((cpu != Some(false)).then(own).into_iter().chain(gpus).collect(), error))
    }

    /// Runs every case, whatever has passed before. Only a device that passes is timed.
    pub async fn run(self) -> DeviceReport {
        let Self { name, description, back_end, memory_bytes } = self;
        let checker = Checker::new(&name);
        let (cases, mut speeds) = (checker.run(&names(Case::all())).await, Vec::new());
        let passed = cases.iter().all(|outcome| outcome.verdict == Verdict::Passed);
        for timing in Timing::all().into_iter().filter(|_| passed) {
            let (Timing { model, engine, .. }, timed) = (timing, checker.time(timing).await);
            speeds.push(EngineSpeeds { model, engine, tokens_per_s: timed.clone().ok(), error: timed.err() });
        }
        let fix = cases.iter().find(|outcome| outcome.is_failure()).map(|outcome| remedy(&name, outcome));
        DeviceReport { name, description, back_end, memory_bytes, passed, fix, cases, speeds }
    }
}
