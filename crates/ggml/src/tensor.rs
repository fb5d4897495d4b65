//! Tensors that outlive a graph: weights, caches, and the fields of ports.

use crate::context::{Context, RawTensor, new_tensor};
use crate::port::Access;
use crate::{Error, Kind, interleaved};
use llama_cpp_sys_2 as sys;
use std::ops::Range;
use std::rc::Rc;

/// Less is not worth a thread.
const LEAST_PIECE_BYTES: usize = 256 << 10;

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
    /// Set if it lies in a port.
    pub(crate) access: Option<Rc<Access>>,
    pub(crate) owner: Rc<(Context, Rc<Buffer>)>,
}

impl Tensor {
    /// ggml aborts unless the tensor fits the buffer at `offset`.
    pub(crate) fn new(buffer: Rc<Buffer>, offset: usize, kind: Kind, shape: [usize; 3], on_gpu: bool) -> Self {
        let context = Context::for_tensors(1);
        // SAFETY: the context is new and has room for one tensor, and ggml checks its bounds.
        let (raw, status) = unsafe {
            let raw = new_tensor(context.0, kind, shape);
            let address = sys::ggml_backend_buffer_get_base(buffer.0).wrapping_byte_add(offset);
            (raw, sys::ggml_backend_tensor_alloc(buffer.0, raw, address))
        };
        assert_eq!(status, sys::GGML_STATUS_SUCCESS, "a back end refused a tensor");
        Self { raw, repacked: false, interleaved: false, on_gpu, access: None, owner: Rc::new((context, buffer)) }
    }

    /// The bytes from `offset` on, as another tensor. Unlike a view it is no operation, so it breaks no fusion, and
    /// back ends do not know that the two overlap.
    pub fn part(&self, kind: Kind, shape: [usize; 3], offset: usize) -> Self {
        self.check(offset, kind.bytes(shape[0]) * shape[1] * shape[2]);
        let buffer = self.owner.1.clone();
        // SAFETY: the buffer is live.
        let start = self.address().addr() - unsafe { sys::ggml_backend_buffer_get_base(buffer.0) }.addr();
        Self { access: self.access.clone(), ..Self::new(buffer, start + offset, kind, shape, self.on_gpu) }
    }

    /// In the address space of its device.
    pub(crate) fn address(&self) -> *mut u8 {
        self.description().data.cast()
    }

    pub fn shape(&self) -> [usize; 3] {
        std::array::from_fn(|axis| self.description().ne[axis] as usize)
    }

    pub fn matrix_bytes(&self) -> usize {
        self.description().nb[2]
    }

    fn description(&self) -> &sys::ggml_tensor {
        // SAFETY: `owner` keeps the description alive, and nothing changes it after allocation.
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

    /// This, `read` and `zero` stop the host until they are done, and do not wait for queued work.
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
        // SAFETY: the range lies inside the allocated tensor.
        unsafe { sys::ggml_backend_tensor_memset(self.raw, 0, bytes.start, bytes.len()) }
    }

    /// Copies these matrices of a stack in RAM to `out`, in ggml's layout, on so many threads.
    pub fn read_matrices(&self, matrices: &[usize], out: &mut [u8], threads: usize) {
        assert!(!self.on_gpu && !self.repacked, "only a stack in RAM can be lent, and ggml's layouts cannot");
        assert_eq!(out.len(), matrices.len() * self.matrix_bytes());
        // SAFETY: the tensor lies in RAM, and nothing writes to it during this call.
        let stack = unsafe { std::slice::from_raw_parts(self.address(), self.bytes()) };
        let (size, row_bytes, is_interleaved) = (self.matrix_bytes(), self.row_bytes(), self.interleaved);
        let piece = (out.len() / threads).clamp(LEAST_PIECE_BYTES, size.max(LEAST_PIECE_BYTES));
        let piece = piece.next_multiple_of(interleaved::GROUP_ROWS * row_bytes);
        let pairs = matrices.iter().map(|&matrix| &stack[matrix * size..][..size]).zip(out.chunks_mut(size));
        let mut pieces: Vec<_> = pairs.flat_map(|(from, to)| from.chunks(piece).zip(to.chunks_mut(piece))).collect();
        let copy = |pieces: &mut [(&[u8], &mut [u8])]| {
            for (from, to) in pieces {
                if is_interleaved { interleaved::deinterleave(from, row_bytes, to) } else { to.copy_from_slice(from) }
            }
        };
        let each = pieces.len().div_ceil(threads).max(LEAST_PIECE_BYTES.div_ceil(size));
        std::thread::scope(|scope| {
            let mut shares = pieces.chunks_mut(each);
            let own = shares.next();
            shares.for_each(|share| drop(scope.spawn(move || copy(share))));
            own.into_iter().for_each(copy);
        });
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
