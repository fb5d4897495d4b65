//! The GPUs that the built-in back ends and the modules at hand can drive.

use crate::module::{self, Module};
use crate::{Error, registry};
use llama_cpp_sys_2 as sys;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_char};

const BUILT_IN: &[&str] = &[
    #[cfg(target_vendor = "apple")]
    "Metal",
    #[cfg(feature = "cuda")]
    "CUDA",
    #[cfg(feature = "rocm")]
    "ROCm",
    #[cfg(feature = "vulkan")]
    "Vulkan",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
}

/// `text` must be null, or end in NUL.
pub(crate) unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
}

/// One that is built in makes a module of its name needless.
fn modules() -> impl Iterator<Item = &'static Module> {
    let is_needed = |module: &&Module| !module.is_cpu && (module.is_named || !BUILT_IN.contains(&&*module.name));
    module::at_hand().iter().filter(is_needed)
}

/// The GPU back ends that are built in or at hand as modules. It loads none.
pub fn gpu_back_ends() -> Vec<String> {
    BUILT_IN.iter().map(ToString::to_string).chain(modules().map(|module| module.name.clone())).collect()
}

fn load(module: &Module) -> &Result<(), String> {
    module.loaded.get_or_init(|| {
        // A module may ask the registry for the CPU.
        let _registry = registry::lock();
        let back_end = module.open()?.start()?;
        // SAFETY: the back end has been started, its name is a static, and the registry is locked.
        unsafe {
            let name = sys::ggml_backend_reg_name(back_end);
            if !sys::ggml_backend_reg_by_name(name).is_null() {
                return Err(format!("the program has a back end for {} already", owned(name).unwrap_or_default()));
            }
            sys::ggml_backend_register(back_end);
        }
        Ok(())
    })
}

/// Why modules cannot be loaded, as where their driver is missing. It is an error only for one that the user named.
/// It starts the drivers, as `gpus` does.
pub fn gpu_module_failures() -> Result<Vec<String>, Error> {
    let failed = modules().filter_map(|module| Some((module, module.failure(load(module).as_ref().err()?))));
    failed.map(|(module, failure)| if module.is_named { Err(Error::Module(failure)) } else { Ok(failure) }).collect()
}

/// Starts the drivers, which may crash or hang, and takes some memory on each GPU. So call it in a child process.
pub fn gpus() -> Vec<Gpu> {
    modules().for_each(|module| _ = load(module));
    let mut all: Vec<Gpu> = handles().into_iter().map(describe).collect();
    // Two back ends may drive one card, and the vendor's own is the one to keep.
    all.sort_by_key(|gpu| gpu.back_end == "Vulkan");
    let mut gpus: Vec<Gpu> = Vec::new();
    for gpu in all {
        let is_twin = |known: &Gpu| gpu.bus.is_some() && known.bus == gpu.bus && known.back_end != gpu.back_end;
        if !gpus.iter().any(is_twin) {
            gpus.push(gpu);
        }
    }
    gpus
}

/// Leaves the other GPUs alone, since asking for their memory would take some of it.
pub(crate) fn named(name: &str) -> Option<sys::ggml_backend_dev_t> {
    // SAFETY: devices and their names are statics of ggml.
    let is_named = |&raw: &_| unsafe { owned(sys::ggml_backend_dev_name(raw)) }.as_deref() == Some(name);
    let find = || handles().into_iter().find(is_named);
    // A device is named after its back end, so other drivers are seldom started.
    let mut modules: Vec<&Module> = modules().collect();
    modules.sort_by_key(|module| !name.starts_with(&module.name));
    find().or_else(|| modules.into_iter().filter(|module| load(module).is_ok()).find_map(|_| find()))
}

fn handles() -> Vec<sys::ggml_backend_dev_t> {
    let _registry = registry::lock();
    // SAFETY: the registry sets itself up on first use, and each index is below its count.
    let all = unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) };
    all.filter(|&raw| {
        // SAFETY: devices are statics of ggml.
        let kind = unsafe { sys::ggml_backend_dev_type(raw) };
        [sys::GGML_BACKEND_DEVICE_TYPE_GPU, sys::GGML_BACKEND_DEVICE_TYPE_IGPU].contains(&kind)
    })
    .collect()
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
        }
    }
}
