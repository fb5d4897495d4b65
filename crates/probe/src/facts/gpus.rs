//! A host's GPUs, from `nvidia-smi`, the PCI bus or the name of Apple's chip.

use super::{Mac, Reader};
use crate::inventory::{Linux, file};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Gpu {
    pub name: String,
    pub is_nvidia: bool,
    /// `None` where it shares the host's memory.
    pub memory_mib: Option<u64>,
    pub nvlinks_up: usize,
    pub nvlinks_down: usize,
}

fn nvidia_gpus(text: &str) -> Option<Vec<Gpu>> {
    let gpu = |line: &str| {
        let (name, memory) = line.rsplit_once(',')?;
        let memory_mib = memory.split_whitespace().next()?.parse().ok();
        Some(Gpu { name: name.trim().to_owned(), is_nvidia: true, memory_mib, ..Gpu::default() })
    };
    text.lines().filter(|line| !line.trim().is_empty()).map(gpu).collect()
}

fn count_nvlinks(text: &str, gpus: &mut [Gpu]) {
    let mut index = None;
    for (key, value) in text.lines().filter_map(|line| line.trim().split_once(':')) {
        index = key.strip_prefix("GPU ").map_or(index, |number| number.parse::<usize>().ok());
        match index.and_then(|index| gpus.get_mut(index)).filter(|_| key.starts_with("Link ")) {
            Some(gpu) if value.contains("GB/s") => gpu.nvlinks_up += 1,
            Some(gpu) => gpu.nvlinks_down += 1,
            None => {}
        }
    }
}

pub(super) fn read(reader: &mut Reader, linux: Option<&Linux>, mac: Option<&Mac>) -> Vec<Gpu> {
    let mut gpus = reader.parse(file::NVIDIA_GPUS, nvidia_gpus).unwrap_or_default();
    count_nvlinks(&reader.parse(file::NVLINK, |text| Some(text.to_owned())).unwrap_or_default(), &mut gpus);
    let has_nvidia = !gpus.is_empty();
    let on_bus = linux.iter().flat_map(|linux| &linux.gpus).map(|gpu| Gpu {
        name: format!("{} GPU at {}", gpu.vendor, gpu.address),
        is_nvidia: gpu.vendor == "NVIDIA",
        ..Gpu::default()
    });
    gpus.extend(on_bus.filter(|gpu| !(gpu.is_nvidia && has_nvidia)));
    let chip = mac.and_then(|mac| mac.chip.clone()).filter(|chip| chip.starts_with("Apple"));
    gpus.extend(chip.map(|name| Gpu { name, ..Gpu::default() }));
    gpus
}
