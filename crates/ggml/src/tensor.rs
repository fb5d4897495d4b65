//! Tensors that outlive a graph: weights, caches and shared inputs.

use crate::context::{Context, RawTensor};
use crate::{Error, Kind, interleaved};
use llama_cpp_sys_2 as sys;
use std::ops::Range;
use std::rc::Rc;

pub(crate) struct Buffer(pub(crate) sys::ggml_backend_buffer_t);

impl Buffer {
    pub(crate) fn new(buffer_type: sys::ggml_backend_buffer_type_t, bytes: usize) -> Result<Self, Error> {
        // SAFETY: buffer types are statics of ggml.
        let raw = unsafe { sys::ggml_backend_buft_alloc_buffer(buffer_type, bytes) };
        if raw.is_null() { Err(Error::OutOfMemory { bytes }) } else { Ok(Self(raw)) }
    }

    /// Decoding streams every weight once per token, and with small pages it stalls on address translation.
    /// The buffer must be in host memory. Systems other than Linux offer no such choice.
    pub(crate) fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies inside the buffer, and this advice changes no contents. Failing is harmless.
        unsafe {
            let (base, size) = (sys::ggml_backend_buffer_get_base(self.0), sys::ggml_backend_buffer_get_size(self.0));
            let skipped = base.cast::<u8>().align_offset(2 << 20).min(size);
            libc::madvise(base.byte_add(skipped), (size - skipped) & !((2 << 20) - 1), libc::MADV_HUGEPAGE);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: every tensor in this buffer holds it, so none is left.
        unsafe { sys::ggml_backend_buffer_free(self.0) }
    }
}

/// A handle to device memory. Clones share it, and a graph keeps alive the tensors that it uses.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) raw: RawTensor,
    /// Whether it has a layout of ggml's, or ours.
    pub(crate) repacked: bool,
    pub(crate) interleaved: bool,
    pub(crate) on_gpu: bool,
    pub(crate) _owner: Rc<(Context, Rc<Buffer>)>,
}

impl Tensor {
    fn description(&self) -> &sys::ggml_tensor {
        // SAFETY: `_owner` keeps the description alive, and nothing changes it after allocation.
        unsafe { &*self.raw }
    }

    pub fn kind(&self) -> Kind {
        Kind(self.description().type_)
    }

    pub fn row_bytes(&self) -> usize {
        self.description().nb[1]
    }

    pub fn bytes(&self) -> usize {
        self.description().nb[3]
    }

    /// A repacked tensor multiplies faster, but cannot be read back.
    pub fn is_repacked(&self) -> bool {
        self.repacked || self.interleaved
    }

    /// Whether products with it can gather their inputs and sum their outputs by themselves.
    pub fn takes_pairs(&self) -> bool {
        self.interleaved
    }

    fn check(&self, offset: usize, length: usize) {
        assert!(!self.is_repacked(), "a repacked tensor only takes an upload");
        assert!(offset + length <= self.bytes(), "access past the end of a tensor");
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.check(offset, bytes.len());
        // SAFETY: the range lies inside the allocated tensor.
        unsafe { sys::ggml_backend_tensor_set(self.raw, bytes.as_ptr().cast(), offset, bytes.len()) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.check(offset, bytes.len());
        // SAFETY: the range lies inside the allocated tensor.
        unsafe { sys::ggml_backend_tensor_get(self.raw, bytes.as_mut_ptr().cast(), offset, bytes.len()) }
    }

    /// One row of a plain matrix or of a table.
    pub fn read_row(&self, row: usize, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.row_bytes());
        if !self.interleaved {
            return self.read(row * bytes.len(), bytes);
        }
        // SAFETY: an interleaved tensor lies in RAM, and nothing writes to it during this call.
        let matrix = unsafe { std::slice::from_raw_parts(self.description().data.cast(), self.description().nb[2]) };
        interleaved::read_row(matrix, row, bytes);
    }

    pub fn zero(&self, bytes: Range<usize>) {
        self.check(bytes.start, bytes.len());
        // Vulkan fills whole words only.
        if self.on_gpu && !(bytes.start | bytes.end).is_multiple_of(4) {
            return self.write(bytes.start, &vec![0; bytes.len()]);
        }
        // SAFETY: the range lies inside the allocated tensor.
        unsafe { sys::ggml_backend_tensor_memset(self.raw, 0, bytes.start, bytes.len()) }
    }

    /// Copies `count` rows within the tensor, on its device. The two ranges may overlap.
    pub fn copy_rows(&self, from: usize, to: usize, count: usize) {
        self.check(from.max(to) * self.row_bytes(), count * self.row_bytes());
        let (columns, most) = (self.description().ne[0], from.abs_diff(to));
        let pieces = if most == 0 { 0 } else { count.div_ceil(most) };
        for piece in 0..pieces {
            // No piece overlaps its own copy, and each is read before another lands on it.
            let start = if to > from { pieces - 1 - piece } else { piece } * most;
            let (context, rows) = (Context::for_tensors(2), most.min(count - start) as i64);
            // SAFETY: the context has room for both views, which lie apart inside the allocated tensor.
            unsafe {
                let [source, target] = [from, to].map(|row| {
                    let offset = (row + start) * self.row_bytes();
                    let view = sys::ggml_view_2d(context.0, self.raw, columns, rows, self.row_bytes(), offset);
                    sys::ggml_backend_view_init(view);
                    view
                });
                sys::ggml_backend_tensor_copy(source, target);
            }
        }
    }

    pub fn upload(&self) -> Upload<'_> {
        let staged = Vec::with_capacity(if self.repacked { self.bytes() } else { 0 });
        Upload { tensor: self, written: 0, staged }
    }
}

/// Fills a tensor from its start, piece by piece. Only one that ggml repacks is staged whole in host memory.
pub struct Upload<'t> {
    tensor: &'t Tensor,
    written: usize,
    staged: Vec<u8>,
}

impl Upload<'_> {
    pub fn push(&mut self, bytes: &[u8]) {
        assert!(self.written + bytes.len() <= self.tensor.bytes(), "access past the end of a tensor");
        if self.tensor.repacked {
            self.staged.extend_from_slice(bytes);
        } else {
            // SAFETY: the range lies inside the allocated tensor.
            unsafe { sys::ggml_backend_tensor_set(self.tensor.raw, bytes.as_ptr().cast(), self.written, bytes.len()) }
        }
        self.written += bytes.len();
    }

    pub fn finish(self) {
        assert_eq!(self.written, self.tensor.bytes(), "an upload must fill its tensor");
        if self.tensor.repacked {
            // SAFETY: `staged` is exactly the tensor's size, the one kind of write that repacking takes.
            unsafe { sys::ggml_backend_tensor_set(self.tensor.raw, self.staged.as_ptr().cast(), 0, self.written) }
        } else if self.tensor.interleaved {
            let &sys::ggml_tensor { data, ne, nb, .. } = self.tensor.description();
            // SAFETY: an interleaved tensor lies in RAM, it has just been filled, and no graph runs during this call.
            let bytes = unsafe { std::slice::from_raw_parts_mut(data.cast(), self.written) };
            interleaved::interleave(bytes, nb[1], ne[1] as usize);
        }
    }
}
