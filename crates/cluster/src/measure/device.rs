//! Each device's speed. A child process measures it, and `devices.json` keeps the result so that plans stay put.

use crate::files::blocking;
use crate::gpus::{NodeGpu, ask_child};
use crate::report::Profile;
use crate::state::{State, clock};
use crate::{MEASURE_COMMAND, Node, stored};
use pyrosome_engine::Measurement;
use pyrosome_planner::Speed;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(30);
/// A driver may compile its kernels first.
const GPU_DEADLINE: Duration = Duration::from_secs(120);
const SHELF_LIFE: Duration = Duration::from_secs(24 * 3600);
const LOOK_AGAIN: Duration = Duration::from_secs(120);
const FASTER: f64 = 1.2;
/// The short test of all cores reads low, so they are taken to stream at least this much more than some of them do.
const LEAST_POOL_GAIN: f64 = 1.25;
/// More memory than this makes no difference to the measurement.
const AMPLE_MEMORY: u64 = 1 << 30;
/// A slow machine, for a device that cannot be measured. The node then reports a problem.
pub(crate) const ASSUMED_SPEED: Speed =
    Speed { bytes_per_s: 5e9, pool_bytes_per_s: 5e9, flops: 20e9, segment_s: 20e-6, wait_s: 0.0 };

#[derive(Serialize, Deserialize)]
struct Entry {
    speed: Speed,
    /// Microseconds since 1970.
    time: u64,
}

impl Entry {
    /// `None` if it is stale or of another shape.
    fn read(value: &Value) -> Option<Self> {
        let entry = Self::deserialize(value).ok()?;
        let Speed { bytes_per_s, flops, segment_s, wait_s, .. } = entry.speed;
        let is_sound =
            [bytes_per_s, flops, segment_s].iter().all(|value| value.is_normal() && *value > 0.0) && wait_s >= 0.0;
        (is_sound && u128::from(clock().abs_diff(entry.time)) < SHELF_LIFE.as_micros()).then_some(entry)
    }

    /// A GPU's entry serves only if it has the cost of a wait.
    fn read_for(value: &Value, is_gpu: bool) -> Option<Self> {
        Self::read(value).filter(|_| !is_gpu || value["speed"]["wait_s"].is_number())
    }

    fn print(measured: Measurement) -> Result<String, String> {
        let Measurement { bytes_per_s, pool_bytes_per_s, flops, segment_s, wait_s } = measured;
        let speed = Speed { bytes_per_s, pool_bytes_per_s, flops, segment_s, wait_s };
        serde_json::to_string(&Self { speed, time: clock() }).map_err(|error| error.to_string())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Devices {
    /// By all that the figures depend on.
    devices: BTreeMap<String, Value>,
    /// The known answers that each has given, by all that they depend on.
    #[serde(default)]
    pub checks: BTreeMap<String, Value>,
}

/// What `MEASURE_COMMAND` prints.
pub fn measure_device(threads: usize, memory_bytes: u64) -> Result<String, String> {
    let mut measured = pyrosome_engine::measure(threads, memory_bytes)?;
    if pyrosome_probe::cores().count > threads {
        measured.pool_bytes_per_s = measured.pool_bytes_per_s.max(LEAST_POOL_GAIN * measured.bytes_per_s);
    }
    Entry::print(measured)
}

/// What `MEASURE_COMMAND` prints when it names a GPU.
pub fn measure_gpu(name: &str, memory_bytes: u64) -> Result<String, String> {
    Entry::print(pyrosome_engine::measure_gpu(name, memory_bytes)?)
}

impl Node {
    pub(crate) async fn keep_device_measured(self) {
        for gpu in self.check_devices().await {
            let speed = self.device_entry(Some(gpu), false).await.map(|entry| entry.speed);
            self.update(|state| state.gpu_speeds.insert(gpu.listed.name.clone(), speed));
        }
        // The stored figures may be from a moment when the machine was crowded, so each start checks them once.
        let mut is_checked = false;
        self.note_speed(self.device_entry(None, false).await);
        loop {
            tokio::time::sleep(LOOK_AGAIN).await;
            let profile = &self.0.profile;
            let has_room =
                |state: &State| state.free_bytes(profile, &[]) >= (profile.memory_bytes / 2).min(AMPLE_MEMORY);
            if self.peek(|state| !state.is_busy(self.id()) && has_room(state)) {
                self.note_speed(self.device_entry(None, !is_checked).await);
                is_checked = true;
            }
        }
    }

    fn note_speed(&self, result: Result<Entry, String>) {
        self.update(|state| match result {
            Ok(entry) => {
                state.speed = Some(entry.speed);
                state.faults.remove("its device");
            }
            Err(cause) => {
                state.speed.get_or_insert(ASSUMED_SPEED);
                state.faults.insert("its device", format!("it cannot be measured, so predictions are off: {cause}"));
            }
        });
    }

    /// With `check`, a stored entry stands only if a new measurement is not clearly faster.
    async fn device_entry(&self, gpu: Option<&NodeGpu>, check: bool) -> Result<Entry, String> {
        let (profile, path) = (&self.0.profile, self.0.config.home.join("devices.json"));
        let (device, offered, free) = match gpu {
            Some(NodeGpu { listed, offered_bytes, .. }) => {
                let offered = offered_bytes.unwrap_or(0);
                (format!("{}, {}", listed.description, listed.name), offered, offered)
            }
            None => {
                let (brand, Profile { kernels, threads, cores, .. }) = (pyrosome_probe::cores().brand, profile);
                let free = self.peek(|state| state.free_bytes(profile, &[]));
                (format!("{brand}, {kernels}, {threads} threads on {cores} cores"), profile.memory_bytes, free)
            }
        };
        // With little memory the test fits in the caches, so its result does not hold for a larger node.
        let [offered, memory] = [offered, free].map(|bytes| 1u64 << bytes.clamp(1, AMPLE_MEMORY).ilog2());
        let key = format!("{device}, {offered} bytes");
        let cached = || Entry::read_for(stored::read::<Devices>(&path).ok()??.devices.get(&key)?, gpu.is_some());
        if let Some(entry) = cached().filter(|_| !check) {
            return Ok(entry);
        }
        let _turn = self.measuring_turn().await;
        // The node whose turn it was may have measured just this.
        let entry = match cached() {
            Some(stored) if !check => return Ok(stored),
            Some(stored) => match self.run_measurement(gpu, memory).await? {
                new if new.speed.bytes_per_s > FASTER * stored.speed.bytes_per_s => new,
                _ => return Ok(stored),
            },
            None => self.run_measurement(gpu, memory).await?,
        };
        // A file that this version cannot read is left as it is. It only saves time.
        if let Ok(devices) = stored::read::<Devices>(&path) {
            let mut devices = devices.unwrap_or_default();
            devices.devices.retain(|_, entry| Entry::read(entry).is_some());
            devices.devices.insert(key, serde_json::to_value(&entry).unwrap_or_default());
            let _ = blocking(move || stored::write(&path, &devices)).await;
        }
        Ok(entry)
    }

    async fn run_measurement(&self, gpu: Option<&NodeGpu>, memory: u64) -> Result<Entry, String> {
        let mut command = Command::new(&self.0.config.executable);
        command.args([MEASURE_COMMAND, &self.0.profile.threads.to_string(), &memory.to_string()]);
        command.args(gpu.map(|gpu| format!("--gpu={}", gpu.listed.name)));
        let printed = tokio::select! {
            printed = ask_child(&mut command, gpu.map_or(DEADLINE, |_| GPU_DEADLINE)) => printed?,
            () = self.leaving() => return std::future::pending().await,
        };
        Entry::read(&printed).ok_or_else(|| format!("its figures make no sense: {printed}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_without_a_wait_serves_a_cpu_and_not_a_gpu() {
        let speed =
            serde_json::json!({"bytes_per_s": 1e10, "pool_bytes_per_s": 1e10, "flops": 1e11, "segment_s": 1e-5});
        let mut entry = serde_json::json!({"speed": speed, "time": clock()});
        let wait = |entry: &Value, is_gpu| Entry::read_for(entry, is_gpu).map(|entry| entry.speed.wait_s);
        assert_eq!([wait(&entry, false), wait(&entry, true)], [Some(0.0), None]);
        entry["speed"]["wait_s"] = 1e-4.into();
        assert_eq!(wait(&entry, true), Some(1e-4));
    }
}
