//! A back end, and the queue of work that it has been given. A GPU has a CPU beside it.
//!
//! A GPU works while the host goes on, and stopping to wait for it is costly. So nothing here waits unless the host
//! needs memory that queued work still uses.

use crate::Error;
use crate::cpu::Cpu;
use crate::memory::{BufferType, Memory};
use llama_cpp_sys_2 as sys;
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

/// What building a graph needs to know of the device that will run it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Target {
    pub backend: sys::ggml_backend_t,
    pub buffer_type: BufferType,
    pub is_gpu: bool,
    /// What the offset of a view must be a multiple of, for operations that care.
    pub view_alignment: usize,
}

pub struct Device {
    pub(crate) backend: sys::ggml_backend_t,
    pub(crate) memory: Memory,
    pub(crate) scratch: sys::ggml_gallocr_t,
    /// Replaced whenever the scratch memory moves. A graph placed under another token is stale.
    pub(crate) scratch_token: RefCell<Rc<()>>,
    pub(crate) fallbacks: RefCell<BTreeSet<String>>,
    pub(crate) cpu: Option<Cpu>,
    /// Whether the host can read and write its memory in place.
    pub(crate) is_addressable: bool,
    /// Metal looks for a failure only in the last graph before a wait.
    checks_only_last_graph: bool,
    threads: usize,
    view_alignment: usize,
    /// Whatever queued work still needs, and how often the host has waited for such work.
    queued: RefCell<Vec<Rc<dyn Any>>>,
    waits: Cell<u64>,
    name: String,
    kernels: String,
    /// A GPU's CPU.
    host: Option<Box<Device>>,
}

impl Device {
    /// Takes over `backend`, which must be live.
    unsafe fn new(backend: sys::ggml_backend_t, name: &str, kernels: String, threads: usize) -> Self {
        // SAFETY: the caller vouches for the back end, and buffer types are statics of ggml.
        let (plain, scratch) = unsafe {
            let plain = sys::ggml_backend_get_default_buffer_type(backend);
            (plain, sys::ggml_gallocr_new(plain))
        };
        Self {
            backend,
            memory: Memory::new(plain),
            scratch,
            scratch_token: RefCell::default(),
            fallbacks: RefCell::default(),
            cpu: None,
            is_addressable: true,
            checks_only_last_graph: false,
            threads,
            view_alignment: 1,
            queued: RefCell::default(),
            waits: Cell::new(0),
            name: name.to_owned(),
            kernels,
            host: None,
        }
    }

    pub fn cpu(threads: usize) -> Result<Self, Error> {
        let (backend, cpu) = Cpu::start(threads)?;
        // SAFETY: the back end is new.
        let mut device = unsafe { Self::new(backend, "CPU", crate::kernels(), threads) };
        (device.memory.repacking, device.cpu) = (cpu.repacking_types(), Some(cpu));
        Ok(device)
    }

    /// The GPU that `gpus` lists as `name`, with a CPU of `threads` beside it.
    pub fn gpu(name: &str, threads: usize) -> Result<Self, Error> {
        let host = Self::cpu(threads)?;
        Self::beside(host, crate::gpu::named(name).ok_or_else(|| Error::Gpu(name.to_owned()))?)
    }

    /// A GPU that is in no list, with a CPU of `threads` beside it.
    ///
    /// # Safety
    ///
    /// `handle` must be a `ggml_backend_dev_t` that stays valid for the life of the process.
    pub unsafe fn unlisted_gpu(handle: *mut std::ffi::c_void, threads: usize) -> Result<Self, Error> {
        Self::beside(Self::cpu(threads)?, handle.cast())
    }

    fn beside(host: Self, raw: sys::ggml_backend_dev_t) -> Result<Self, Error> {
        let gpu = crate::gpu::describe(raw);
        // SAFETY: devices, buffer types and their names are statics of ggml, and the back end is checked before use.
        unsafe {
            let backend = sys::ggml_backend_dev_init(raw, std::ptr::null());
            if backend.is_null() {
                return Err(Error::Gpu(gpu.name.clone()));
            }
            let kernels = format!("{} on {}", gpu.back_end, gpu.description);
            let mut device = Self::new(backend, &gpu.name, kernels, host.threads);
            let plain = device.memory.plain;
            if gpu.back_end == "Vulkan" {
                device.view_alignment = sys::ggml_backend_buft_get_alignment(plain);
            }
            // Metal's shared buffers are plain RAM, though it does not say so. It gives the others a longer name.
            let is_shared = gpu.back_end == "Metal"
                && crate::gpu::owned(sys::ggml_backend_buft_name(plain)) == Some(gpu.name.clone());
            device.is_addressable = is_shared || sys::ggml_backend_buft_is_host(plain);
            device.checks_only_last_graph = gpu.back_end == "Metal";
            device.host = Some(Box::new(host));
            Ok(device)
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Devices that differ here round differently.
    pub fn kernels(&self) -> &str {
        &self.kernels
    }

    /// Of the CPU.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn is_gpu(&self) -> bool {
        self.host.is_some()
    }

    /// The device whose tensors lie in RAM: a GPU's CPU, or this very one.
    pub fn host(&self) -> &Self {
        self.host.as_deref().unwrap_or(self)
    }

    /// The operations that have had to run on the CPU so far.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallbacks.borrow().iter().cloned().collect()
    }

    pub(crate) fn target(&self) -> Target {
        let Self { backend, view_alignment, .. } = *self;
        Target { backend, buffer_type: self.memory.plain, is_gpu: self.is_gpu(), view_alignment }
    }

    /// Must come before each graph is queued.
    pub(crate) fn make_ready(&self) {
        self.cpu.iter().for_each(Cpu::adapt);
        if self.checks_only_last_graph {
            self.wait();
        }
    }

    /// Notes work that has been queued, and keeps `needed` until it is done. Gives what `is_done` takes.
    pub(crate) fn note_queued(&self, needed: Rc<dyn Any>) -> u64 {
        if self.is_gpu() {
            self.queued.borrow_mut().push(needed);
        }
        self.waits.get() + u64::from(self.is_gpu())
    }

    pub(crate) fn is_done(&self, work: u64) -> bool {
        work <= self.waits.get()
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.queued.borrow().is_empty()
    }

    /// Returns once all queued work is done. If that has failed, the process ends.
    pub fn wait(&self) {
        let queued = self.queued.take();
        if !queued.is_empty() {
            // SAFETY: the back end is live.
            unsafe { sys::ggml_backend_synchronize(self.backend) };
            self.waits.set(self.waits.get() + 1);
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: nothing is computing, and graphs reach the scratch memory only through a borrow of `self`.
        unsafe {
            sys::ggml_gallocr_free(self.scratch);
            sys::ggml_backend_free(self.backend);
        }
    }
}
