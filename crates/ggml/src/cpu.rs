//! ggml's CPU back end, and its threads.

use crate::Error;
use llama_cpp_sys_2 as sys;
use std::ptr::null_mut;

/// How long idle workers spin before they sleep, in ggml's units of about 2 ms: enough to bridge a collective.
const POLL_LEVEL: u32 = 2;
/// ggml's own limit.
const MAX_THREADS: usize = 512;

/// The threads of a CPU back end. They must outlive it.
pub(crate) struct Cpu {
    device: sys::ggml_backend_dev_t,
    pool: sys::ggml_threadpool_t,
}

impl Cpu {
    /// A back end, which the caller must free, and its threads.
    pub(crate) fn start(threads: usize) -> Result<(sys::ggml_backend_t, Self), Error> {
        crate::log::install();
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Backend { threads });
        }
        // SAFETY: the back end is checked before use.
        unsafe {
            let backend = sys::ggml_backend_cpu_init();
            if backend.is_null() {
                return Err(Error::Backend { threads });
            }
            let mut params = sys::ggml_threadpool_params_default(threads as i32);
            params.poll = POLL_LEVEL;
            let pool = sys::ggml_threadpool_new(&mut params);
            sys::ggml_backend_cpu_set_n_threads(backend, threads as i32);
            sys::ggml_backend_cpu_set_threadpool(backend, pool);
            Ok((backend, Self { device: sys::ggml_backend_get_device(backend), pool }))
        }
    }

    pub(crate) fn has_avx512(&self) -> bool {
        // SAFETY: the query returns a constant.
        unsafe { sys::ggml_cpu_has_avx512() != 0 }
    }

    /// The buffer types that rearrange weights for its kernels.
    pub(crate) fn repacking_types(&self) -> Vec<sys::ggml_backend_buffer_type_t> {
        let mut types = Vec::new();
        // SAFETY: ggml documents this name as a function of this type, which returns a null-terminated static list.
        unsafe {
            let registry = sys::ggml_backend_dev_backend_reg(self.device);
            let address =
                sys::ggml_backend_reg_get_proc_address(registry, c"ggml_backend_dev_get_extra_bufts".as_ptr());
            let list: sys::ggml_backend_dev_get_extra_bufts_t = std::mem::transmute(address);
            let mut entry = list.map_or(null_mut(), |list| list(self.device));
            while !entry.is_null() && !(*entry).is_null() {
                types.push(*entry);
                entry = entry.add(1);
            }
        }
        types
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        // SAFETY: the back end that used the pool is gone.
        unsafe { sys::ggml_threadpool_free(self.pool) }
    }
}
