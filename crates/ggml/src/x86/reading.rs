//! How a core gets the most from memory, which differs among CPUs. It changes no result.

use super::format::{Format, Strip};
use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

const ZEN_5: u32 = 0x1A;
const LONE_STREAM_AHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// So many groups are read side by side, and prefetching runs so many strips ahead in each.
    pub streams: usize,
    pub ahead: usize,
}

impl Reading {
    pub fn of<F: Format>() -> Self {
        // Two cores of a Zen 5 read 45 GB/s with one stream each, and 33 with four.
        static PREFERS_ONE_STREAM: LazyLock<bool> = LazyLock::new(|| amd_family().is_some_and(|own| own >= ZEN_5));
        match *PREFERS_ONE_STREAM {
            true => Self { streams: 1, ahead: LONE_STREAM_AHEAD_BYTES / size_of::<Strip>() },
            false => Self { streams: F::STREAMS, ahead: F::PANELS_AHEAD * F::STRIPS },
        }
    }
}

fn amd_family() -> Option<u32> {
    let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
    let is_amd = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD";
    is_amd.then_some((signature >> 8 & 0xF) + (signature >> 20 & 0xFF))
}
