//! A PyTorch tensor's memory, borrowed through DLPack.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::slice;

use bytemuck::Pod;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::error::bad_input;

const DEVICE_CPU: i32 = 1;

/// `DLTensor`, which a `DLManagedTensor` starts with.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    _device_id: i32,
    dimensions: i32,
    _type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A contiguous CPU tensor of `T`, or the bytes of one of any type.
pub struct Tensor<T = u8> {
    start: *mut T,
    len: usize,
    /// The size of the last dimension.
    pub columns: usize,
    pub element_bytes: usize,
    /// Never consumed, so it holds the storage until it is dropped.
    _capsule: Py<PyCapsule>,
}

// SAFETY: the memory belongs to no thread, and is reached only through `get` and `get_mut`.
unsafe impl<T: Send> Send for Tensor<T> {}
// SAFETY: a shared reference only reads.
unsafe impl<T: Sync> Sync for Tensor<T> {}

impl<T: Pod> Tensor<T> {
    pub fn get(&self) -> &[T] {
        // SAFETY: `extract` checked that these are `len` aligned values, and the capsule keeps them alive. As for
        // PyTorch's own operations, other threads must not change or resize a tensor that a call is using.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    pub fn get_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `get`. The package allocates outputs itself; the one that a user may give is tested with
        // `overlaps` first.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// The values, for a borrower that is stored beside this tensor.
    ///
    /// # Safety
    /// The slice must not be used once `self` is dropped.
    pub unsafe fn lend(&self) -> &'static [T] {
        // SAFETY: as in `get`, and moving `self` does not move the values.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.start.wrapping_add(other.len) && other.start < self.start.wrapping_add(self.len)
    }

    pub fn row_bytes(&self) -> usize {
        self.columns * self.element_bytes
    }
}

impl<T: Pod> FromPyObject<'_, '_> for Tensor<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        let capsule = EXPORT.import(py, "torch.utils.dlpack", "to_dlpack")?.call1((object,))?;
        let capsule = capsule.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule of this name holds a `DLManagedTensor`, which lives as long as the capsule.
        let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Description>().as_ref() };
        if tensor.device_type != DEVICE_CPU || tensor.dimensions < 1 {
            return Err(bad_input(py, "expected a CPU tensor of at least one dimension"));
        }
        let per_dimension = |values: *const i64| {
            // SAFETY: DLPack's shape, and its strides unless they are null, have one value per dimension.
            (!values.is_null()).then(|| unsafe { slice::from_raw_parts(values, tensor.dimensions as usize) })
        };
        let shape = per_dimension(tensor.shape).unwrap_or_default();
        let element_bytes = usize::from(tensor.bits / 8) * usize::from(tensor.lanes);
        let bytes = shape.iter().product::<i64>() as usize * element_bytes;
        let start = match bytes {
            0 => std::ptr::dangling_mut(),
            _ => tensor.data.wrapping_byte_add(tensor.byte_offset as usize).cast::<T>(),
        };
        let packed = bytes == 0 || per_dimension(tensor.strides).is_none_or(|strides| is_packed(shape, strides));
        if !packed || start.is_null() || !start.is_aligned() || ![1, element_bytes].contains(&size_of::<T>()) {
            return Err(bad_input(py, "expected a contiguous, aligned tensor of the right type; pass a clone"));
        }
        let columns = shape.last().map_or(0, |&columns| columns as usize);
        Ok(Self { start, len: bytes / size_of::<T>(), columns, element_bytes, _capsule: capsule.unbind() })
    }
}

fn is_packed(shape: &[i64], strides: &[i64]) -> bool {
    let mut expected = 1;
    shape.iter().zip(strides).rev().all(|(&size, &stride)| {
        let fits = size == 1 || stride == expected;
        expected *= size;
        fits
    })
}
