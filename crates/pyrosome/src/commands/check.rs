use crate::table::{indent, table};
use anyhow::{Result, bail};
use clap::Args;
use pyrosome_cluster::{DeviceReport, EngineSpeeds, size};
use pyrosome_engine::check::{Outcome, Speeds, Verdict};
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Args)]
pub struct CheckArgs {
    /// What to check: cpu, gpu, a back end such as cuda, or GPUs such as CUDA0,CUDA1 [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// It is meant to be published, so it names no host and no user.
#[derive(Serialize)]
struct Report {
    version: &'static str,
    commit: &'static str,
    os: String,
    kernels: String,
    passed: bool,
    /// Why the GPUs could not be listed.
    gpu_error: Option<String>,
    devices: Vec<DeviceReport>,
}

pub async fn main(args: CheckArgs) -> Result<()> {
    let (mut devices, gpu_error) = DeviceReport::unchecked(&args.device).await.map_err(anyhow::Error::msg)?;
    for device in &mut devices {
        super::note(format!("Checking {}", device.name));
        device.check().await;
    }
    let failed = devices.iter().filter(|device| !device.passed).map(|device| format!("{} did not pass", device.name));
    let faults: Vec<_> = failed.chain(gpu_error.iter().map(|_| "the GPUs cannot be listed".to_owned())).collect();
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        commit: env!("COMMIT"),
        os: pyrosome_probe::operating_system(),
        kernels: pyrosome_engine::kernels(),
        passed: faults.is_empty(),
        gpu_error,
        devices,
    };
    let printed = super::print(if args.json { serde_json::to_string_pretty(&report)? } else { describe(&report) });
    if !report.passed {
        bail!("{}; the report says why", faults.join(", and "));
    }
    printed
}

fn describe(Report { version, commit, os, kernels, gpu_error, devices, .. }: &Report) -> String {
    let unlisted = gpu_error.iter().map(|error| format!("The GPUs cannot be listed: {error}"));
    let head = format!("Pyrosome {version} ({commit}) on {os}\nKernels: {kernels}");
    [head].into_iter().chain(unlisted).chain(devices.iter().map(describe_device)).collect::<Vec<_>>().join("\n\n")
}

fn describe_device(device: &DeviceReport) -> String {
    let DeviceReport { name, description, cases, speeds, .. } = device;
    let passed = cases.iter().filter(|outcome| outcome.verdict == Verdict::Passed).count();
    let memory = device.memory_bytes.map(|bytes| format!(", {}", size(bytes))).unwrap_or_default();
    let header = ["Known answer", "Result", "Error", "Limit", ""].map(str::to_owned).to_vec();
    let mut parts = vec![table([header].into_iter().chain(cases.iter().map(case_row)))];
    let on_cpu: BTreeSet<&str> = cases.iter().flat_map(|outcome| &outcome.on_cpu).map(String::as_str).collect();
    if !on_cpu.is_empty() {
        parts.push(format!("Left to the CPU, and so not proved:\n{}", indent(&Vec::from_iter(on_cpu).join("\n"))));
    }
    if !speeds.is_empty() {
        let header = ["Model", "Engine", "Prefill", "Decode", "32 streams", ""].map(str::to_owned).to_vec();
        let rows = table([header].into_iter().chain(speeds.iter().map(speed_row)));
        parts.push(format!(
            "Tokens/s on tiny models, with one CPU thread. They show the overhead of a step, not real speed.\n{rows}"
        ));
    }
    parts.extend(device.fix.iter().map(|fix| format!("Fix: {fix}")));
    let body = Vec::from_iter(parts.iter().map(|part| indent(part))).join("\n\n");
    format!("{name} ({description}{memory}): {passed} of {} passed\n{body}", cases.len())
}

fn case_row(Outcome { case, verdict, error, tolerance, detail, .. }: &Outcome) -> Vec<String> {
    let result = match verdict {
        Verdict::Passed => "ok",
        Verdict::Wrong => "WRONG",
        Verdict::Crashed => "CRASHED",
        Verdict::Hung => "HUNG",
        Verdict::NotRun => "not run",
    };
    let absent = if *verdict == Verdict::Wrong { "not a number" } else { "" };
    let error = error.map_or_else(|| absent.to_owned(), |error| format!("{error:.4}"));
    let detail = if *verdict == Verdict::Passed { "" } else { detail };
    vec![case.clone(), result.to_owned(), error, tolerance.to_string(), detail.to_owned()]
}

fn speed_row(EngineSpeeds { model, engine, tokens_per_s, error, .. }: &EngineSpeeds) -> Vec<String> {
    let figures =
        |speeds: Speeds| [speeds.prefill, speeds.decode, speeds.decode_32_streams].map(|one| format!("{one:.0}"));
    let names = [model, engine].map(ToString::to_string);
    [&names[..], &tokens_per_s.map(figures).unwrap_or_default(), &[error.clone().unwrap_or_default()]].concat()
}
