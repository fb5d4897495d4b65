//! A back end with its memory for weights and its scratch memory for graphs. A GPU has a CPU beside it.

use crate::context::{Context, RawTensor, new_tensor};
use crate::cpu::Cpu;
use crate::tensor::Buffer;
use crate::{Error, Kind, Tensor, own_kernels};
use llama_cpp_sys_2 as sys;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

/// Weights are packed into slabs, so that they can lie on huge pages. An unused tail is never touched.
const SLAB_BYTES: usize = 256 << 20;
/// A GPU takes a whole slab at once, so its slabs are small, and a weight past an eighth of one lies apart.
const GPU_SLAB_BYTES: usize = 16 << 20;

const AMX_BLOCK: usize = 32;

type BufferType = sys::ggml_backend_buffer_type_t;

/// What a weight is used for, which decides whether it may be repacked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Plain,
    /// Only ever the matrix of `Node::project`.
    Matrix,
    /// That, and its rows are looked up with `Tensor::read_row`.
    Table,
    /// Only ever the matrices of `Node::project_experts`.
    Experts,
}

struct Slab {
    buffer_type: BufferType,
    buffer: Rc<Buffer>,
    used: usize,
    size: usize,
}

pub struct Device {
    pub(crate) backend: sys::ggml_backend_t,
    pub(crate) scratch: sys::ggml_gallocr_t,
    /// Replaced whenever the scratch memory moves. A graph placed under another token is stale.
    pub(crate) scratch_token: RefCell<Rc<()>>,
    /// Counts computed segments: an output is valid until the next one.
    pub(crate) runs: Cell<u64>,
    /// What the offset of a view must be a multiple of, for operations that care.
    pub(crate) view_alignment: usize,
    /// The operations that a simulated GPU lacks.
    pub(crate) lacks: &'static [&'static str],
    pub(crate) fallbacks: RefCell<BTreeSet<String>>,
    name: String,
    kernels: String,
    /// A GPU's CPU.
    host: Option<Box<Device>>,
    cpu: Option<Cpu>,
    plain: BufferType,
    repacking: Vec<BufferType>,
    slabs: RefCell<Vec<Slab>>,
    weight_bytes: Cell<u64>,
}

impl Device {
    /// Takes over `backend`, which must be live.
    unsafe fn new(backend: sys::ggml_backend_t, name: &str, kernels: String) -> Self {
        // SAFETY: the caller vouches for the back end, and buffer types are statics of ggml.
        let (plain, scratch) = unsafe {
            let plain = sys::ggml_backend_get_default_buffer_type(backend);
            (plain, sys::ggml_gallocr_new(plain))
        };
        Self {
            backend,
            scratch,
            scratch_token: RefCell::default(),
            runs: Cell::new(0),
            view_alignment: 1,
            lacks: &[],
            fallbacks: RefCell::default(),
            name: name.to_owned(),
            kernels,
            host: None,
            cpu: None,
            plain,
            repacking: Vec::new(),
            slabs: RefCell::default(),
            weight_bytes: Cell::new(0),
        }
    }

    pub fn cpu(threads: usize) -> Result<Self, Error> {
        let (backend, cpu) = Cpu::start(threads)?;
        // SAFETY: the back end is new.
        let mut device = unsafe { Self::new(backend, "CPU", crate::kernels()) };
        (device.repacking, device.cpu) = (cpu.repacking_types(), Some(cpu));
        Ok(device)
    }

    /// The GPU that `gpus` lists as `name`, with a CPU of `threads` beside it.
    pub fn gpu(name: &str, threads: usize) -> Result<Self, Error> {
        let (host, missing) = (Self::cpu(threads)?, || Error::Gpu(name.to_owned()));
        let gpu = crate::gpu::named(name).ok_or_else(missing)?;
        // SAFETY: devices and buffer types are statics of ggml, and the back end is checked before use.
        unsafe {
            let backend = sys::ggml_backend_dev_init(gpu.raw, std::ptr::null());
            if backend.is_null() {
                return Err(missing());
            }
            let mut device = Self::new(backend, name, format!("{} on {}", gpu.back_end, gpu.description));
            if gpu.back_end == "Vulkan" {
                device.view_alignment = sys::ggml_backend_buft_get_alignment(device.plain);
            }
            device.host = Some(Box::new(host));
            Ok(device)
        }
    }

    /// For tests: a CPU that takes a GPU's paths, and lacks the operations that ggml names in `lacks`.
    #[doc(hidden)]
    pub fn simulated_gpu(lacks: &'static [&'static str]) -> Result<Self, Error> {
        let mut device = Self::cpu(1)?;
        (device.name, device.kernels) = ("Simulated0".to_owned(), "Simulated".to_owned());
        (device.host, device.lacks, device.repacking) = (Some(Box::new(Self::cpu(1)?)), lacks, Vec::new());
        Ok(device)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Devices that differ here round differently.
    pub fn kernels(&self) -> &str {
        &self.kernels
    }

    pub fn is_gpu(&self) -> bool {
        self.host.is_some()
    }

    /// The device whose tensors lie in RAM: a GPU's CPU, or this very one.
    pub fn host(&self) -> &Self {
        self.host.as_deref().unwrap_or(self)
    }

    /// The size of its weights, without those of a GPU's CPU.
    pub fn weight_bytes(&self) -> u64 {
        self.weight_bytes.get()
    }

    /// The operations that have had to run on the CPU so far.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallbacks.borrow().iter().cloned().collect()
    }

    fn buffer(&self, buffer_type: BufferType, bytes: usize) -> Result<Buffer, Error> {
        let on_gpu = || Error::GpuMemory { device: self.name.clone(), bytes };
        Buffer::new(buffer_type, bytes).map_err(|error| if self.is_gpu() { on_gpu() } else { error })
    }

    /// A tensor in memory of its own, with unspecified contents. Host pages are taken only when written.
    pub fn tensor(&self, kind: Kind, shape: [usize; 3]) -> Result<Tensor, Error> {
        let context = Context::for_tensors(1);
        // SAFETY: the context is new and has room for one tensor.
        let raw = unsafe { new_tensor(context.0, kind, shape) };
        let buffer = Rc::new(self.buffer(self.plain, padded_size(self.plain, raw))?);
        self.place(context, raw, self.plain, buffer, 0)
    }

    /// A tensor that stays for the life of the device, in the fastest layout that `usage` allows.
    pub fn weight(&self, kind: Kind, shape: [usize; 3], usage: Usage) -> Result<Tensor, Error> {
        let interleaves = self.interleaves(kind, shape, usage);
        let is_wide = self.cpu.as_ref().is_some_and(Cpu::has_avx512);
        // ggml's layouts have AVX-512 and AMX kernels for many tokens, but give experts one token at a time.
        let mut layouts =
            self.repacking.iter().copied().filter(|_| !interleaves || (is_wide && usage == Usage::Matrix));
        let repacking = layouts.find(|&candidate| self.repacks(candidate, kind, shape, usage));
        let buffer_type = repacking.unwrap_or(self.plain);
        let context = Context::for_tensors(1);
        // SAFETY: the context is new and has room for one tensor.
        let raw = unsafe { new_tensor(context.0, kind, shape) };
        let bytes = padded_size(buffer_type, raw);

        let mut slabs = self.slabs.borrow_mut();
        let fits = |slab: &Slab| slab.buffer_type == buffer_type && slab.size - slab.used >= bytes;
        let index = slabs.iter().position(fits).unwrap_or(slabs.len());
        if index == slabs.len() {
            let size = match self.is_gpu() {
                true if bytes > GPU_SLAB_BYTES / 8 => bytes,
                true => GPU_SLAB_BYTES,
                false => bytes.max(SLAB_BYTES),
            };
            let buffer = self.buffer(buffer_type, size)?;
            if self.is_gpu() {
                // SAFETY: the buffer is live, and this only labels it.
                unsafe { sys::ggml_backend_buffer_set_usage(buffer.0, sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS) };
            } else {
                buffer.prefer_huge_pages();
            }
            slabs.push(Slab { buffer_type, buffer: Rc::new(buffer), used: 0, size });
        }
        let slab = &mut slabs[index];
        slab.used += bytes;
        let mut tensor = self.place(context, raw, buffer_type, slab.buffer.clone(), slab.used - bytes)?;
        tensor.interleaved = interleaves && repacking.is_none();
        self.weight_bytes.set(self.weight_bytes.get() + tensor.bytes() as u64);
        Ok(tensor)
    }

    fn place(
        &self,
        context: Context,
        raw: RawTensor,
        buffer_type: BufferType,
        buffer: Rc<Buffer>,
        offset: usize,
    ) -> Result<Tensor, Error> {
        // SAFETY: callers set aside the tensor's padded size at `offset`, and ggml checks the bounds again.
        let status = unsafe {
            let address = sys::ggml_backend_buffer_get_base(buffer.0).wrapping_byte_add(offset);
            sys::ggml_backend_tensor_alloc(buffer.0, raw, address)
        };
        if status != sys::GGML_STATUS_SUCCESS {
            return Err(Error::OutOfMemory { bytes: padded_size(buffer_type, raw) });
        }
        Ok(Tensor {
            raw,
            repacked: buffer_type != self.plain,
            interleaved: false,
            on_gpu: self.is_gpu(),
            _owner: Rc::new((context, buffer)),
        })
    }

    fn interleaves(&self, kind: Kind, shape: [usize; 3], usage: Usage) -> bool {
        let is_multiplied = usage == Usage::Experts || (usage != Usage::Plain && shape[2] == 1);
        is_multiplied && !self.is_gpu() && own_kernels::multiplies(kind)
    }

    /// Asks the back end whether it could multiply by such a weight if it lay in `buffer_type`.
    fn repacks(&self, buffer_type: BufferType, kind: Kind, shape: [usize; 3], usage: Usage) -> bool {
        // For rows of one block, ggml's AMX kernel adds its result to whatever the output held.
        if shape[0] <= AMX_BLOCK {
            return false;
        }
        let Ok(empty) = Buffer::new(buffer_type, 0) else { return false };
        let context = Context::for_tensors(4);
        // SAFETY: the context has room for these descriptions, which are inspected and never computed.
        unsafe {
            let weight = new_tensor(context.0, kind, shape);
            (*weight).buffer = empty.0;
            let product = match usage {
                Usage::Plain | Usage::Table => return false,
                Usage::Matrix => {
                    sys::ggml_mul_mat(context.0, weight, new_tensor(context.0, Kind::F32, [shape[0], 8, 1]))
                }
                Usage::Experts => {
                    let rows = new_tensor(context.0, Kind::F32, [shape[0], 1, 8]);
                    sys::ggml_mul_mat_id(context.0, weight, rows, new_tensor(context.0, Kind::I32, [1, 8, 1]))
                }
            };
            sys::ggml_backend_supports_op(self.backend, product)
        }
    }
}

fn padded_size(buffer_type: BufferType, tensor: RawTensor) -> usize {
    // SAFETY: both pointers are live, and the calls only read them.
    let (bytes, alignment) = unsafe {
        (sys::ggml_backend_buft_get_alloc_size(buffer_type, tensor), sys::ggml_backend_buft_get_alignment(buffer_type))
    };
    bytes.max(1).next_multiple_of(alignment.max(64))
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: nothing is computing, and graphs reach the scratch memory only through a borrow of `self`.
        unsafe {
            sys::ggml_gallocr_free(self.scratch);
            sys::ggml_backend_free(self.backend);
        }
    }
}
