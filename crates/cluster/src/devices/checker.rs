//! Checks in a child process, so that a device that crashes or hangs fails a case and harms nothing else, and the
//! report that `pyrosome check` makes of them.

use super::gpus::{CPU, DeviceList};
use super::hardware::{names, remedy};
use crate::processes::{CHECK_COMMAND, Child, TIME_COMMAND, ask_child, next_answer, own_command};
use pyrosome_engine::Gpu;
use pyrosome_engine::check::{Case, Outcome, Speeds, Timing, Verdict};
use serde::Serialize;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;
use tokio::time::timeout;

/// For each case. A GPU's driver may compile its kernels first, which takes lavapipe two minutes on a busy machine.
const CPU_DEADLINE: Duration = Duration::from_secs(60);
pub(super) const GPU_DEADLINE: Duration = Duration::from_secs(300);
/// These come from outside: from a user, or from a system that is short of memory.
const STOP_SIGNALS: [i32; 4] = [1, 2, 9, 15];

/// What `CHECK_COMMAND` does: it prints a line of JSON as each case ends.
pub fn answer_cases(cases: &[String], gpu: Option<&str>) -> io::Result<()> {
    for name in cases {
        let case = Case::named(name).ok_or_else(|| io::Error::other(format!("no check is named {name:?}")))?;
        // A driver may have left a line of its own open.
        writeln!(io::stdout(), "\n{}", serde_json::to_string(&case.run(gpu))?)?;
    }
    Ok(())
}

/// What `TIME_COMMAND` prints.
pub fn time_engine(model: &str, engine: &str, gpu: Option<&str>) -> Result<String, String> {
    let timing = Timing::all().into_iter().find(|timing| (timing.model, timing.engine) == (model, engine));
    let speeds = timing.ok_or_else(|| format!("{engine} has no timing on {model}"))?.run(gpu)?;
    serde_json::to_string(&speeds).map_err(|error| error.to_string())
}

pub(super) struct Checker<'c> {
    child: &'c (dyn Fn(&str) -> Command + Sync),
    gpu: Option<&'c str>,
    deadline: Duration,
}

impl<'c> Checker<'c> {
    pub fn new(device: &'c str) -> Self {
        let gpu = Some(device).filter(|&device| device != CPU);
        let deadline = gpu.map_or(CPU_DEADLINE, |_| GPU_DEADLINE);
        Self { child: &own_command, gpu, deadline }
    }

    fn command(&self, name: &str) -> Command {
        let mut command = (self.child)(name);
        command.args(self.gpu.map(|gpu| format!("--gpu={gpu}")));
        command
    }

    pub async fn time(&self, timing: Timing) -> Result<Speeds, String> {
        ask_child(self.command(TIME_COMMAND).args([timing.model, timing.engine]), self.deadline).await
    }

    /// An outcome for each case. After a crash a new child goes on with the next, and after a hang none does.
    pub async fn run(&self, cases: &[String]) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        while outcomes.len() < cases.len() {
            let Err((verdict, detail)) = self.run_child(cases, &mut outcomes).await else { break };
            outcomes.push(Outcome::unanswered(&cases[outcomes.len()], verdict, detail.clone()));
            if verdict != Verdict::Crashed {
                let cause = if verdict == Verdict::Hung { "an earlier check hung".to_owned() } else { detail };
                let left_out = |case: &String| Outcome::unanswered(case, Verdict::NotRun, cause.clone());
                outcomes.extend(cases[outcomes.len()..].iter().map(left_out));
            }
        }
        outcomes
    }

    /// Adds the outcomes that are missing, or says what became of the child in the first case that it did not answer.
    async fn run_child(&self, cases: &[String], outcomes: &mut Vec<Outcome>) -> Result<(), (Verdict, String)> {
        let child = Child::start(self.command(CHECK_COMMAND).args(&cases[outcomes.len()..]), Stdio::null(), |_| ());
        let (child, mut output) =
            child.map_err(|error| (Verdict::NotRun, format!("its process cannot be started: {error}")))?;
        let hung = |_| (Verdict::Hung, format!("no answer for {} s", self.deadline.as_secs()));
        while outcomes.len() < cases.len()
            && let Some(outcome) = timeout(self.deadline, next_answer(&mut output)).await.map_err(hung)?
        {
            outcomes.push(outcome);
        }
        let (status, last_message) = child.wait().await;
        if outcomes.len() == cases.len() {
            return Ok(());
        }
        let was_stopped =
            status.and_then(|status| status.signal()).is_some_and(|signal| STOP_SIGNALS.contains(&signal));
        let how = status.map_or_else(|| "its output ended".to_owned(), |status| status.to_string());
        let detail = last_message.map_or_else(|| how.clone(), |line| format!("{how}: {line}"));
        Err((if was_stopped { Verdict::NotRun } else { Verdict::Crashed }, detail))
    }
}

#[derive(Default, Serialize)]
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

impl DeviceReport {
    /// The devices that `serve --device` would choose by these names, and why the GPUs cannot be listed, if so.
    pub async fn unchecked(names: &[String]) -> Result<(Vec<Self>, Option<String>), String> {
        let DeviceList { gpus, cpu, error, .. } = DeviceList::named(names, None).await?;
        let description = pyrosome_probe::cores().brand;
        let own = Self { name: CPU.into(), description, back_end: CPU.into(), ..Self::default() };
        let gpus = gpus.into_iter().filter(|gpu| gpu.is_chosen).map(|gpu| {
            let Gpu { name, description, back_end, memory_bytes, .. } = gpu.listed;
            Self { name, description, back_end, memory_bytes, ..Self::default() }
        });
        Ok(((cpu != Some(false)).then_some(own).into_iter().chain(gpus).collect(), error))
    }

    /// Runs every case, whatever has passed before. Only a device that passes is timed.
    pub async fn check(&mut self) {
        let checker = Checker::new(&self.name);
        self.cases = checker.run(&names(Case::all())).await;
        self.passed = self.cases.iter().all(|outcome| outcome.verdict == Verdict::Passed);
        self.fix = self.cases.iter().find(|outcome| outcome.is_failure()).map(|outcome| remedy(&self.name, outcome));
        for timing in Timing::all().into_iter().filter(|_| self.passed) {
            let (Timing { model, engine, .. }, timed) = (timing, checker.time(timing).await);
            self.speeds.push(EngineSpeeds { model, engine, tokens_per_s: timed.clone().ok(), error: timed.err() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the cases `one`, `two` and `three` in a script that does `fault` in the second.
    async fn outcomes(fault: &str, deadline: Duration) -> Vec<Outcome> {
        let folder = tempfile::tempdir().unwrap();
        let (path, passed) = (folder.path().join("child"), Outcome::unanswered("%s", Verdict::Passed, String::new()));
        let answer = format!("echo a driver chatters; printf '{}\\n' $case", serde_json::to_string(&passed).unwrap());
        let script = format!("#!/bin/sh\nfor case; do [ $case != two ] || {{ {fault}; }}; {answer}; done");
        // Written by a child, so that no process that another test is starting holds it open.
        let write = ["-c", "printf %s \"$1\" >\"$0\"; chmod +x \"$0\"", path.to_str().unwrap(), &script];
        assert!(Command::new("sh").args(write).status().await.unwrap().success());
        let checker = Checker { deadline, child: &|_| Command::new(&path), ..Checker::new(CPU) };
        checker.run(&["one", "two", "three"].map(str::to_owned)).await
    }

    fn verdicts(outcomes: &[Outcome]) -> Vec<Verdict> {
        outcomes.iter().map(|outcome| outcome.verdict).collect()
    }

    #[tokio::test]
    async fn a_crash_fails_its_own_case_and_a_kill_from_outside_fails_none() {
        let crashed = outcomes("ulimit -c 0; echo bad tile >&2; kill -s ILL $$", CPU_DEADLINE).await;
        assert_eq!(verdicts(&crashed), [Verdict::Passed, Verdict::Crashed, Verdict::Passed]);
        let message = crashed[1].to_string();
        assert!(["check of two", "SIGILL", "bad tile"].iter().all(|part| message.contains(part)), "{message}");
        let killed = outcomes("kill -s KILL $$", CPU_DEADLINE).await;
        assert_eq!(verdicts(&killed), [Verdict::Passed, Verdict::NotRun, Verdict::NotRun]);
    }

    #[tokio::test]
    async fn a_hang_fails_and_ends_the_checks() {
        let hung = verdicts(&outcomes("exec sleep 60", Duration::from_millis(200)).await);
        // On a crowded machine even the first case can be late.
        let (passed, late) = (Verdict::Passed, [Verdict::Hung, Verdict::NotRun, Verdict::NotRun]);
        assert!(hung == [passed, late[0], late[1]] || hung == late, "{hung:?}");
    }
}
