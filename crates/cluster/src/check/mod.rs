//! Known answers as the gate to a rank: a node checks each device at its start, and again for each model that it is to
//! hold. A device that fails a case takes no rank of a model that needs it, until the node restarts.

mod child;
mod passes;
mod report;

pub use child::{answer_cases, time_engine};
pub use report::{DeviceCheck, DeviceReport, EngineSpeeds};

use crate::Node;
use crate::gpus::NodeGpu;
use crate::placing::Draft;
use crate::report::Report;
use crate::state::State;
use child::Checker;
use futures_util::future::join_all;
use pyrosome_checkpoint::{KvType, Model};
use pyrosome_engine::check::{Case, Outcome, Verdict};
use pyrosome_planner::PlannedRank;
use std::collections::{BTreeMap, BTreeSet};

/// As `PlannedRank::device` names it.
pub(crate) const CPU: &str = "CPU";

/// By the device's name, the cases that it has failed.
pub(crate) type Failures = BTreeMap<String, Vec<Outcome>>;

pub(crate) fn names(cases: Vec<Case>) -> Vec<String> {
    cases.iter().map(Case::to_string).collect()
}

/// The names of the cases for a rank of this model, and for the draft model that it also runs.
pub(crate) fn cases_of_rank(model: &Model, kv_type: KvType, draft: Option<&Draft>) -> Vec<String> {
    let of_draft = draft.into_iter().flat_map(|draft| Case::for_model(&draft.config.model, draft.config.kv_type));
    let cases = Case::for_model(model, kv_type).into_iter().chain(of_draft);
    cases.map(|case| case.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// What a user can do about a case that a device did not pass.
fn remedy(device: &str, outcome: &Outcome) -> String {
    let own = match device {
        CPU => "start the node with PYROSOME_CPU=built-in, in a portable build if this one was made for this CPU",
        _ => "update its driver, or start the node with a --device that leaves it out",
    };
    let other = if outcome.is_about_the_cache() { "use --kv-type f16, or " } else { "" };
    format!("{other}{own}; `pyrosome check` prints a report for a bug")
}

/// Worded to follow the device's name.
fn explain(device: &str, outcome: &Outcome) -> String {
    match outcome.is_failure() {
        true => format!("{outcome}; {}", remedy(device, outcome)),
        false => outcome.to_string(),
    }
}

impl Report {
    /// How a device of the node failed one of the cases with these names, worded to follow its name.
    pub fn failure(&self, device: &str, cases: &[String]) -> Option<String> {
        let failed = self.failed_checks.get(device)?.iter().find(|outcome| cases.contains(&outcome.case))?;
        Some(explain(device, failed))
    }

    /// Why a device of the node takes no rank of any model.
    pub fn basic_failure(&self, device: &str) -> Option<String> {
        self.failed_checks.get(device)?;
        Some(format!("it {}", self.failure(device, &names(Case::basic()))?))
    }

    /// The failures that `gpu_problems` does not list: the CPU's, and those that rule out only some models.
    pub fn check_problems(&self) -> Vec<(String, String)> {
        let mut problems = Vec::new();
        for (device, failed) in &self.failed_checks {
            match self.basic_failure(device) {
                Some(cause) => problems.extend((device == CPU).then(|| ("its CPU".to_owned(), cause))),
                None => problems.extend(failed.iter().map(|outcome| {
                    let subject = if device == CPU { "its CPU" } else { device };
                    (format!("{subject} for some models"), format!("it {}", explain(device, outcome)))
                })),
            }
        }
        problems
    }
}

impl Node {
    /// The first of these cases that a device does not pass. Those that it has passed or failed before are not run.
    async fn first_miss(&self, device: &str, cases: &[String]) -> Option<Outcome> {
        let failed = self.peek(|state| state.failed_checks.get(device).cloned().unwrap_or_default());
        if let Some(outcome) = failed.into_iter().find(|outcome| cases.contains(&outcome.case)) {
            return Some(outcome);
        }
        let passes = self.passes(device);
        if passes.missing(cases).is_empty() {
            return None;
        }
        // On a CPU it would disturb a measurement, and the node whose turn it was may have checked just these.
        let turn = if device == CPU { self.measuring_turn().await } else { None };
        let checker = Checker::new(&self.0.config.executable, device);
        let outcomes = checker.run(&passes.missing(cases)).await;
        let (passed, missed): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(|one| one.verdict == Verdict::Passed);
        let _turn = if turn.is_none() { self.measuring_turn().await } else { turn };
        passes.add(passed.into_iter().map(|outcome| outcome.case).collect()).await;
        self.update(|state| {
            for outcome in missed.iter().filter(|outcome| outcome.is_failure()) {
                let failed = state.failed_checks.entry(device.to_owned()).or_default();
                failed.retain(|earlier| earlier.case != outcome.case);
                failed.push(outcome.clone());
            }
        });
        missed.into_iter().min_by_key(|outcome| !outcome.is_failure())
    }

    /// Runs the basic cases on all devices at once, and gives the GPUs that passed. A CPU that cannot run them now
    /// does so before its first rank.
    pub(crate) async fn check_devices(&self) -> Vec<&NodeGpu> {
        let (basic, gpus) = (names(Case::basic()), Vec::from_iter(self.0.profile.devices.offered()));
        let devices = gpus.iter().map(|gpu| gpu.listed.name.as_str()).chain([CPU]);
        let checks = Vec::from_iter(devices.map(|device| self.first_miss(device, &basic)));
        let misses = tokio::select! {
            misses = join_all(checks) => misses,
            () = self.leaving() => std::future::pending().await,
        };
        let mut passed = Vec::new();
        for (gpu, miss) in gpus.into_iter().zip(misses) {
            match miss {
                Some(miss) => {
                    _ = self.update(|state| state.gpu_speeds.insert(gpu.listed.name.clone(), Err(format!("it {miss}"))))
                }
                None => passed.push(gpu),
            }
        }
        passed
    }

    /// A GPU's first check can be slow, since its driver compiles kernels. While no worker is ready, nothing can be
    /// placed, and so nothing is lost by waiting for that.
    pub(crate) async fn await_first_worker(&self) {
        let is_over = |state: &State| {
            let workers = || state.members.staying().filter(|report| report.profile.worker);
            let has_gpus = workers().any(|report| report.profile.devices.offered().next().is_some());
            (!has_gpus || workers().any(|report| report.speed.is_some())).then_some(())
        };
        self.until(child::GPU_DEADLINE, is_over).await;
    }

    /// Checks what a rank is to compute on: its device, and the CPU too if experts stay in RAM.
    pub(crate) async fn check_rank(&self, rank: &PlannedRank, cases: &[String]) -> Result<(), String> {
        let for_experts =
            (!rank.ram_expert_layers().is_empty()).then_some((CPU, "the CPU, which its experts in RAM need,"));
        let subject = if rank.gpu.is_some() { rank.device() } else { "the CPU" };
        for (device, subject) in [(rank.device(), subject)].into_iter().chain(for_experts) {
            let miss = tokio::select! {
                miss = self.first_miss(device, cases) => miss,
                () = self.leaving() => return Err("the node was stopped".to_owned()),
            };
            miss.map_or(Ok(()), |miss| Err(format!("{subject} {}", explain(device, &miss))))?;
        }
        Ok(())
    }
}
