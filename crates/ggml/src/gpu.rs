//! The GPUs that this build's back ends can drive.

use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, c_char};

/// The GPU back ends that were compiled in.
pub const GPU_BACK_ENDS: &[&str] = &[
    #[cfg(target_vendor = "apple")]
    "Metal",
    #[cfg(feature = "cuda")]
    "CUDA",
    #[cfg(feature = "rocm")]
    "ROCm",
    #[cfg(feature = "vulkan")]
    "Vulkan",
];

#[derive(Clone, Debug)]
pub struct Gpu {
    /// ggml's name, such as `CUDA0`.
    pub name: String,
    pub description: String,
    pub back_end: String,
    /// `None` if the driver does not say. Metal gives its working set.
    pub memory_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// Whether its memory is the host's.
    pub unified: bool,
    /// Its PCI address, if it has one.
    pub bus: Option<String>,
    pub(crate) raw: sys::ggml_backend_dev_t,
}

/// `text` must be null, or end in NUL.
pub(crate) unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
}

/// Starts the drivers, which may crash or hang, and takes some memory on each GPU. So call it in a child process.
pub fn gpus() -> Vec<Gpu> {
    let mut gpus: Vec<Gpu> = Vec::new();
    for gpu in handles().map(describe) {
        // Two back ends may drive one card. ggml lists the vendor's own first.
        let is_twin = |known: &Gpu| gpu.bus.is_some() && known.bus == gpu.bus && known.back_end != gpu.back_end;
        if !gpus.iter().any(is_twin) {
            gpus.push(gpu);
        }
    }
    gpus
}

/// Leaves the other GPUs alone, since asking for their memory would take some of it.
pub(crate) fn named(name: &str) -> Option<Gpu> {
    // SAFETY: devices and their names are statics of ggml.
    let is_named = |&raw: &_| unsafe { owned(sys::ggml_backend_dev_name(raw)) }.as_deref() == Some(name);
    handles().find(is_named).map(describe)
}

fn handles() -> impl Iterator<Item = sys::ggml_backend_dev_t> {
    crate::log::install();
    // SAFETY: the registry sets itself up on first use, and each index is below its count.
    let all = unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) };
    all.filter(|&raw| {
        // SAFETY: devices are statics of ggml.
        let kind = unsafe { sys::ggml_backend_dev_type(raw) };
        [sys::GGML_BACKEND_DEVICE_TYPE_GPU, sys::GGML_BACKEND_DEVICE_TYPE_IGPU].contains(&kind)
    })
}

pub(crate) fn describe(raw: sys::ggml_backend_dev_t) -> Gpu {
    // SAFETY: zeros are valid properties, and ggml fills them with numbers and with strings that the device owns.
    unsafe {
        let mut properties: sys::ggml_backend_dev_props = std::mem::zeroed();
        sys::ggml_backend_dev_get_props(raw, &mut properties);
        let registry = owned(sys::ggml_backend_reg_name(sys::ggml_backend_dev_backend_reg(raw))).unwrap_or_default();
        let is_metal = registry == "MTL";
        let memory_bytes = Some(properties.memory_total as u64).filter(|&bytes| bytes > 0);
        Gpu {
            name: owned(properties.name).unwrap_or_default(),
            description: owned(properties.description).unwrap_or_default(),
            back_end: if is_metal { "Metal".to_owned() } else { registry },
            memory_bytes,
            free_bytes: memory_bytes.map(|total| total.min(properties.memory_free as u64)),
            unified: properties.type_ == sys::GGML_BACKEND_DEVICE_TYPE_IGPU
                || (is_metal && cfg!(target_arch = "aarch64")),
            bus: owned(properties.device_id),
            raw,
        }
    }
}
