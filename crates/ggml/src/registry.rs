//! ggml's registry of back ends, where libllama and modules look for devices.
//!
//! Its first use starts the drivers of the built-in GPU back ends. So our engine's CPU does without it.

use crate::simd;
use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, c_void};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Held while the registry is changed or walked, since it has no lock of its own. Its CPU is then the variant in use.
pub(crate) fn lock() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    static SWAPPED: Once = Once::new();
    let guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: both back ends are statics that have been started. The built-in one is only taken off the list.
    SWAPPED.call_once(|| unsafe {
        let (chosen, built_in) = (simd::in_use().back_end, sys::ggml_backend_cpu_reg());
        if chosen != built_in {
            sys::ggml_backend_unload(built_in);
            sys::ggml_backend_register(chosen);
        }
    });
    guard
}

/// What a started back end offers under `name`. `F` must be an `Option` of that function's type.
pub(crate) unsafe fn function<F>(back_end: sys::ggml_backend_reg_t, name: &CStr) -> F {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller vouches for both, and null becomes `None`.
    unsafe { std::mem::transmute_copy(&sys::ggml_backend_reg_get_proc_address(back_end, name.as_ptr())) }
}
