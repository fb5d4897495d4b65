//! What comes from the process's surroundings: variables, the state folder and signals.

use crate::commands::note;
use anyhow::{Context, Result, anyhow};
use pyrosome_comm::ClusterKey;
use pyrosome_store::path_variable;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::signal::unix::{SignalKind, signal};

pub const CLUSTER_KEY: &str = "PYROSOME_CLUSTER_KEY";
pub const API_KEY: &str = "PYROSOME_API_KEY";

/// A variable read by `parse`. An empty one counts as unset.
pub fn variable<T, E: std::fmt::Display>(name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let parsed = Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose();
    parsed.map_err(|error| anyhow!("{name} cannot be used: {error}"))
}

pub fn home() -> Result<PathBuf> {
    let data = || path_variable("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    let home = path_variable("PYROSOME_HOME").or_else(|| Some(data()?.join("pyrosome")));
    Ok(std::path::absolute(home.context("there is no home folder; set PYROSOME_HOME")?)?)
}

pub fn key_from_variable() -> Result<Option<ClusterKey>> {
    variable(CLUSTER_KEY, str::parse)
}

/// The key that a node started here uses. It is made if there is none.
pub fn cluster_key() -> Result<ClusterKey> {
    key_from_variable()?.map_or_else(|| Ok(pyrosome_cluster::load_key(&home()?)?), Ok)
}

pub fn api_key() -> Result<Option<String>> {
    variable(API_KEY, crate::units::api_key)
}

static KEEPS_INTERRUPTS: AtomicBool = AtomicBool::new(false);

/// From now on Ctrl-C is the caller's to handle, and no longer ends `termination`.
pub fn keep_interrupts() {
    KEEPS_INTERRUPTS.store(true, Ordering::Relaxed);
}

/// Takes over SIGINT, SIGTERM and, unless under `nohup`, SIGHUP at once. Gives a future that ends on any of them.
pub fn termination() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = (!pyrosome_probe::ignores_hangups()).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        let interrupted =
            async { while interrupt.recv().await.is_some() && KEEPS_INTERRUPTS.load(Ordering::Relaxed) {} };
        tokio::select! {
            () = interrupted => {}
            _ = terminate.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    })
}

/// Says so if the binary leaves speed on the table. With Metal the CPU computes next to nothing.
pub fn warn_of_unused_simd() {
    let unused = pyrosome_engine::unused_cpu_features();
    if !unused.is_empty() && !pyrosome_engine::gpu_back_ends().iter().any(|name| name == "Metal") {
        let unused = unused.join(", ");
        note(format!(
            "warning: this CPU has {unused}, which this build does not use; keep the archive's modules beside the \
             program, or build with RUSTFLAGS=\"-C target-cpu=native\""
        ));
    }
}
