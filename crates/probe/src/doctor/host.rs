//! What concerns any host: its tools, its build, its sleep, and how it differs from the others.

use super::Severity::{Info, Warning};
use super::action::Action;
use super::{Code, Finding, list};
use crate::facts::{Host, Mac, numbers};
use crate::inventory::{Cause, Failure, file};

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let failures = host.inventory.failures.iter().filter(|(file, _)| !is_expected_to_fail(host, file));
    let unreadable = host.unreadable.iter().map(|(file, evidence)| {
        let message = format!("{file} cannot be understood, and is not judged");
        Finding::new(Code::OutputUnreadable, Warning, &host.name, message)
            .seen(evidence)
            .fix("save the host again with `pyrosome doctor --save DIR`; if this stays, report it with that folder")
    });
    let failures = failures.map(|(_, failure)| tool(host, failure));
    failures.chain(unreadable).chain(unused_cpu_features(host)).chain(sleep(host)).collect()
}

/// Another finding gives the cause.
fn is_expected_to_fail(host: &Host, name: &str) -> bool {
    let is_too_old = host.mac.as_ref().is_some_and(Mac::is_too_old);
    match name {
        file::RDMA_CTL | file::IBV_DEVICES => is_too_old,
        file::IBV_DEVINFO => is_too_old || host.rdma.listed.as_ref().is_some_and(Vec::is_empty),
        file::NVLINK => host.inventory.failures.contains_key(file::NVIDIA_GPUS),
        _ => false,
    }
}

fn tool(host: &Host, Failure { command, cause }: &Failure) -> Finding {
    let name = command.split(' ').next().unwrap_or_default();
    let finding = |code, what: &str| {
        Finding::new(code, Warning, &host.name, format!("`{command}` {what}, so what it shows is not known"))
    };
    match cause {
        Cause::Missing => finding(Code::ToolMissing, "cannot be run")
            .seen(format!("{name} is neither on PATH nor in the system's folders"))
            .fix(format!("install {name}, or add its folder to PATH")),
        Cause::Failed(said) => finding(Code::ToolFailed, "failed")
            .seen(said)
            .fix(format!("run `{command}` and mend what it reports"))
            .run(command),
        Cause::TimedOut { seconds } => finding(Code::ToolTimeout, "hangs")
            .seen(format!("no result after {seconds} s"))
            .fix("try again; if it still hangs, a driver is probably stuck, so restart the host"),
    }
}

fn unused_cpu_features(host: &Host) -> Option<Finding> {
    let build = host.inventory.build.as_ref().filter(|build| !build.unused_cpu_features.is_empty())?;
    let message = format!("the CPU has {}, which this build does not use", list(&build.unused_cpu_features));
    let fix = "keep the archive's modules beside the program, or build on this host with `scripts/pyrosome`, with \
               RUSTFLAGS unset or holding `-C target-cpu=native`";
    // A Mac computes on its GPU, and one archive serves all of Apple's chips.
    let severity = if host.mac.is_some() { Info } else { Warning };
    let finding = Finding::new(Code::CpuFeaturesUnused, severity, &host.name, message);
    let seen = [&[format!("it uses: {}", build.kernels)], &*build.module_failures].concat();
    Some(finding.seen(seen.join("; ")).fix(fix))
}

fn sleep(host: &Host) -> Option<Finding> {
    let finding = Finding::new(Code::MaySleep, Warning, &host.name, "it may sleep, which takes its shards down");
    if let Some(minutes) = host.mac.as_ref().and_then(|mac| mac.sleep_minutes).filter(|&minutes| minutes > 0) {
        let fix = "sudo pmset -c sleep 0; keep a laptop open and on mains power";
        return Some(
            finding
                .seen(format!("pmset: sleep {minutes}"))
                .fix(fix)
                .run("sudo pmset -c sleep 0")
                .action(Action::KeepMacAwake { minutes }),
        );
    }
    let cause = host.linux.as_ref()?.sleep_cause.as_ref()?;
    let finding = finding.seen(format!("{cause}, and suspend.target is not masked"));
    Some(finding.fix_by("sudo systemctl mask sleep.target suspend.target").action(Action::KeepLinuxAwake))
}

/// A finding for each host whose version is not the highest.
fn behind_newest(versions: Vec<(&String, String)>, finding: impl Fn(&str, &str, &str) -> Finding) -> Vec<Finding> {
    let key = |version: &str| version.split(' ').map(numbers).collect::<Vec<_>>();
    let Some((leader, newest)) = versions.iter().max_by_key(|(_, version)| key(version)) else { return Vec::new() };
    let behind = versions.iter().filter(|(_, version)| version != newest);
    behind.map(|(name, own)| finding(name, own, newest).seen(format!("{name}: {own}; {leader}: {newest}"))).collect()
}

pub(super) fn compare(hosts: &[&Host], views: &[&Host]) -> Vec<Finding> {
    let macs = || hosts.iter().filter_map(|host| Some((&host.name, host.mac.as_ref()?)));
    let have_builds = macs().all(|(_, mac)| mac.build.is_some() == mac.version.is_some());
    let systems = macs().filter_map(|(name, mac)| {
        let builds = mac.build.iter().filter(|_| have_builds);
        Some((name, builds.fold(mac.version.clone()?, |version, build| format!("{version} ({build})"))))
    });
    let mut findings = behind_newest(systems.collect(), |name, own, newest| {
        let message = format!("it runs macOS {own} and another Mac {newest}; RDMA may fail between versions");
        Finding::new(Code::OsDiffers, Warning, name, message).fix(format!("install macOS {newest} on {name}"))
    });
    let versions = views.iter().filter_map(|view| Some((&view.inventory.name, view.inventory.build.clone()?.version)));
    findings.extend(behind_newest(versions.collect(), |name, own, newest| {
        Finding::new(Code::VersionDiffers, Warning, name, format!("it runs Pyrosome {own} and another host {newest}"))
            .fix(format!("build Pyrosome {newest} on {name}, and restart its node"))
    }));
    findings
}
