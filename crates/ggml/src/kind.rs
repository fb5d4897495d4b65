//! Element types, and conversion between them and `f32`.

use llama_cpp_sys_2 as sys;

/// One of ggml's element types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub(crate) sys::ggml_type);

impl Kind {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);
    pub const Q8_0: Self = Self(sys::GGML_TYPE_Q8_0);
    pub const I64: Self = Self(sys::GGML_TYPE_I64);
    pub const I32: Self = Self(sys::GGML_TYPE_I32);

    /// The type that GGUF files number `id`, if this ggml has it.
    pub fn from_id(id: u32) -> Option<Self> {
        (id < sys::GGML_TYPE_COUNT).then_some(Self(id)).filter(|kind| kind.block_values() > 0)
    }

    fn traits(self) -> &'static sys::ggml_type_traits {
        // SAFETY: the id is below GGML_TYPE_COUNT, and the table is a constant.
        unsafe { &*sys::ggml_get_type_traits(self.0) }
    }

    pub fn block_values(self) -> usize {
        self.traits().blck_size as usize
    }

    /// The size of `values` elements, which must be whole blocks.
    pub fn bytes(self, values: usize) -> usize {
        assert!(values.is_multiple_of(self.block_values()), "{values} values are not whole blocks of {self:?}");
        values / self.block_values() * self.traits().type_size
    }

    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        if self == Self::F32 {
            return bytemuck::cast_slice_mut(values).copy_from_slice(bytes);
        }
        assert!(bytes.is_empty() || bytes.as_ptr().cast::<u32>().is_aligned(), "blocks are not aligned");
        let to_float = self.traits().to_float.expect("every type of weight converts to f32");
        // SAFETY: the lengths and the blocks' alignment were checked above.
        unsafe { to_float(bytes.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64) }
    }

    /// Replaces `bytes` with `values`, which are rows of `row` elements.
    pub fn encode(self, values: &[f32], row: usize, bytes: &mut Vec<u8>) {
        let rows = values.len() / row;
        bytes.resize(self.bytes(row) * rows, 0);
        assert!(bytes.is_empty() || bytes.as_ptr().cast::<u32>().is_aligned(), "blocks are not aligned");
        let (source, target) = (values.as_ptr(), bytes.as_mut_ptr().cast());
        // SAFETY: both buffers hold `rows` rows, and the target is aligned. No importance matrix is given.
        unsafe { sys::ggml_quantize_chunk(self.0, source, target, 0, rows as i64, row as i64, std::ptr::null()) };
    }
}
