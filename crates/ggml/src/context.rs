//! Storage for tensor and graph descriptions. It never holds tensor data.

use crate::Kind;
use llama_cpp_sys_2 as sys;

pub(crate) type RawTensor = *mut sys::ggml_tensor;

pub(crate) struct Context(pub(crate) *mut sys::ggml_context);

pub(crate) fn tensor_overhead() -> usize {
    // SAFETY: returns a constant.
    unsafe { sys::ggml_tensor_overhead() }
}

impl Context {
    pub(crate) fn new(bytes: usize) -> Self {
        let params = sys::ggml_init_params { mem_size: bytes, mem_buffer: std::ptr::null_mut(), no_alloc: true };
        // SAFETY: with a null buffer ggml allocates its own, and aborts if it cannot.
        Self(unsafe { sys::ggml_init(params) })
    }

    pub(crate) fn for_tensors(count: usize) -> Self {
        Self::new(count * tensor_overhead())
    }

    pub(crate) fn free_bytes(&self) -> usize {
        // SAFETY: the context is live.
        unsafe { sys::ggml_get_mem_size(self.0) - sys::ggml_used_mem(self.0) }
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = RawTensor> {
        let present = |tensor: RawTensor| (!tensor.is_null()).then_some(tensor);
        // SAFETY: the context is live.
        let first = unsafe { sys::ggml_get_first_tensor(self.0) };
        std::iter::successors(present(first), move |&tensor| {
            // SAFETY: the iterator borrows the context, and `tensor` came from it.
            present(unsafe { sys::ggml_get_next_tensor(self.0, tensor) })
        })
    }
}

/// Describes a tensor in `context`, which must be live and have room. The innermost dimension comes first.
pub(crate) unsafe fn new_tensor(context: *mut sys::ggml_context, kind: Kind, shape: [usize; 3]) -> RawTensor {
    assert!(shape[0].is_multiple_of(kind.block_values()), "rows must be whole blocks");
    let [columns, rows, count] = shape.map(|size| size as i64);
    // SAFETY: the caller vouches for the context.
    unsafe { sys::ggml_new_tensor_3d(context, kind.0, columns, rows, count) }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every holder of a tensor from this context also holds the context.
        unsafe { sys::ggml_free(self.0) }
    }
}
