//! For tests: a GPU that computes on the CPU, and counts what a real one would be charged for.
//!
//! It puts queued work off until the host waits, so a missing wait gives a wrong answer.
#![allow(unsafe_code)]

use pyrosome_ggml::Device;
use std::ffi::{CString, c_char, c_void};
use std::ops::Sub;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

/// The same GPU as a back end for `GGML_BACKEND_PATH`. It reads the variables `COUNTS` (a file for `Counts::read`),
/// `COUNTING_DEVICES` (how many), and `COUNTING_LACKS`, `COUNTING_WRONG` and `COUNTING_LIKE_METAL` (as in `Quirks`).
/// If the file that `COUNTING_FAILS` names appears, it is removed, and the next graph with attention fails as on Metal.
/// With `COUNTING_HANGS`, that graph never ends.
pub const MODULE: &str = env!("COUNTING_MODULE");

unsafe extern "C" {
    fn counting_gpu_new(
        name: *const c_char,
        lacks: *const c_char,
        wrong: *const c_char,
        is_like_metal: bool,
        counters: *const AtomicU64,
    ) -> *mut c_void;
}

macro_rules! counts {
    ($($(#[$meaning:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Counts {
            $($(#[$meaning])* pub $name: u64,)*
        }

        const COUNTERS: usize = [$(stringify!($name)),*].len();

        impl Counts {
            fn new([$($name),*]: [u64; COUNTERS]) -> Self {
                Self { $($name),* }
            }
        }

        impl Sub for Counts {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name - earlier.$name),* }
            }
        }
    };
}

counts! {
    graphs,
    /// Before any is fused.
    operations,
    /// The operations of graphs that differ from the last one with the same first node. CUDA launches those one by one.
    unreplayed,
    /// How often the host has stopped until the device caught up.
    waits,
    bytes_up,
    bytes_down,
    allocations,
    /// The slots of a cache that attention has read, with their padding.
    attended_slots,
    expert_products,
    /// The graphs that the back end was asked to optimize.
    optimized,
    /// Runs of operations that real back ends fuse: a router's top-k,
    fused_routers,
    /// RoPE with the cache's store,
    fused_stores,
    /// gate, up and their activation,
    fused_gates,
    /// and the weighted sum of experts.
    fused_sums,
    /// The products that are asked to sum in F32.
    f32_products,
    /// The buffers that were left when a process ran its destructors, on which Metal aborts.
    buffers_at_exit,
}

impl Counts {
    /// The totals of all processes whose `COUNTS` named this file.
    pub fn read(path: &Path) -> std::io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let counters: Vec<u64> = bytes.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes)).collect();
        counters.try_into().map(Self::new).map_err(|_| std::io::ErrorKind::InvalidData.into())
    }
}

/// How a GPU differs from a flawless CUDA card.
#[derive(Clone, Copy, Default)]
pub struct Quirks {
    /// The operations that it lacks, by ggml's names and with commas between them.
    pub lacks: &'static str,
    /// Those whose results it spoils.
    pub wrong: &'static str,
    /// It goes by Metal's name, the host addresses its memory, and its attention uses memory behind the result.
    pub is_like_metal: bool,
}

/// The running totals of the GPUs that are opened through it.
#[derive(Default)]
pub struct Counter([AtomicU64; COUNTERS]);

impl Counter {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; COUNTERS])
    }

    pub fn open(&'static self, Quirks { lacks, wrong, is_like_metal }: Quirks) -> Device {
        let [lacks, wrong] = [lacks, wrong].map(|names| CString::new(names).expect("names have no NUL"));
        // SAFETY: the strings are copied, the counters are static and as many as it adds to, and it is never freed.
        let device = unsafe {
            let handle =
                counting_gpu_new(c"Counting0".as_ptr(), lacks.as_ptr(), wrong.as_ptr(), is_like_metal, self.0.as_ptr());
            Device::unlisted_gpu(handle, 1)
        };
        device.expect("the counting GPU needs only the CPU")
    }

    pub fn counts(&self) -> Counts {
        Counts::new(self.0.each_ref().map(|counter| counter.load(Ordering::Relaxed)))
    }
}

/// A GPU whose counts nobody reads.
pub fn gpu(quirks: Quirks) -> Device {
    static UNREAD: Counter = Counter::new();
    UNREAD.open(quirks)
}
