//! Keeps ggml's and libllama's chatter out of standard error, where only their errors belong.

use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once, PoisonError};

/// The first error since it was last taken. Later ones only repeat that something failed.
static FIRST_ERROR: Mutex<Option<String>> = Mutex::new(None);

/// How Metal says that work has failed, which it does in no other way until it is given more.
const METAL_FAILURE: &str = "ggml_metal_synchronize: error: ";
/// After this status, its next line has the cause.
const HAS_CAUSE: &str = "with status 5";
static IS_CAUSE_DUE: AtomicBool = AtomicBool::new(false);

pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the callback is a plain function that ignores its user data. libllama hands it on to ggml.
    INSTALLED.call_once(|| unsafe { sys::llama_log_set(Some(print_errors), std::ptr::null_mut()) });
}

/// Why the last call failed, for those that give only a null or a number.
pub(crate) fn take_error() -> String {
    let error = FIRST_ERROR.lock().unwrap_or_else(PoisonError::into_inner).take();
    error.unwrap_or_else(|| "it gives no reason".to_owned())
}

unsafe extern "C" fn print_errors(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    if level == sys::GGML_LOG_LEVEL_ERROR && !text.is_null() {
        // SAFETY: ggml passes a NUL-terminated string that lives until this call returns.
        let text = unsafe { CStr::from_ptr(text) };
        let _ = std::io::stderr().write_all(text.to_bytes());
        let line = text.to_string_lossy().split_whitespace().collect::<Vec<_>>().join(" ");
        // What the host would read next is stale. Other back ends abort on such a failure by themselves.
        if line.starts_with(METAL_FAILURE) && line.ends_with(HAS_CAUSE) {
            IS_CAUSE_DUE.store(true, Ordering::Relaxed);
        } else if line.starts_with(METAL_FAILURE) || IS_CAUSE_DUE.load(Ordering::Relaxed) {
            let cause = line.rsplit_once("error: ").map_or(&*line, |(_, cause)| cause);
            let advice = "close what else uses the GPU, or lower --gpu-memory";
            let _ = writeln!(std::io::stderr(), "Metal failed in a step: {cause}; {advice}");
            crate::exit(1);
        }
        let without_function = line.split_once(": ").map_or(&*line, |(_, rest)| rest);
        FIRST_ERROR.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(without_function.to_owned());
    }
}
