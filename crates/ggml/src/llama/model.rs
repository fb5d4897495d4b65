//! Loading a model's weights onto this rank's device and those of others.

use super::{LlamaError, Rpc};
use crate::{Device, log, registry};
use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};

/// What follows the last layer. On this rank it saves sending logits back, and a second copy of a tied embedding.
const HEAD_TENSORS: &CStr = c"^(output|token_embd\\.|cls|dense_)";

/// The layers that other ranks hold. This rank's own come before them on a CPU and after them on a GPU, because
/// libllama gives the first layers to the CPU and the head to the last device.
pub struct RemoteLayers {
    pub rpc: Rpc,
    /// Each peer and its count of layers, in the order of the layers.
    pub peers: Vec<(usize, usize)>,
    pub own: usize,
    /// The blocks of the file that follow the layers, and are not run.
    pub unused: usize,
}

/// libllama aborts on some files, so use this in a child process.
pub struct LlamaModel(pub(super) NonNull<sys::llama_model>);

unsafe extern "C" {
    safe fn pyrosome_llama_architecture(index: usize) -> *const c_char;
    fn pyrosome_llama_load(path: *const c_char, options: *const sys::llama_model_params) -> *mut sys::llama_model;
}

impl LlamaModel {
    /// The values of `general.architecture` that libllama knows.
    pub fn architectures() -> Vec<String> {
        let names = (0..).map(|index| pyrosome_llama_architecture(index)).take_while(|name| !name.is_null());
        // SAFETY: each is a terminated string constant.
        names.map(|name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()).collect()
    }

    /// Whether a rank that loads onto `device` holds the last layers and not the first.
    pub fn holds_last_layers(device: &Device) -> bool {
        // SAFETY: the back end is live, and so is its device.
        let kind = unsafe { sys::ggml_backend_dev_type(sys::ggml_backend_get_device(device.backend)) };
        kind != sys::GGML_BACKEND_DEVICE_TYPE_CPU
    }

    /// `path` is a GGUF file, or the first part of one. Weights are read and not mapped, so that those of other ranks
    /// take no memory here. `progress` is called for each tensor.
    pub fn load(
        path: &Path,
        device: &Device,
        remote: Option<&RemoteLayers>,
        progress: &dyn Fn(),
    ) -> Result<Self, LlamaError> {
        unsafe extern "C" fn report(_: f32, progress: *mut c_void) -> bool {
            // SAFETY: it is the pointer given below, and libllama calls this only during that load, on its thread.
            unsafe { (*progress.cast::<&dyn Fn()>())() };
            true
        }
        let failure = |cause: &str| LlamaError::Load(cause.to_owned());
        let path = CString::new(path.as_os_str().as_encoded_bytes()).map_err(|_| failure("its path has a NUL byte"))?;
        let on_cpu = !Self::holds_last_layers(device);
        let (mut devices, mut counts) = (Vec::new(), Vec::new());
        if let Some(RemoteLayers { rpc, peers, .. }) = remote {
            (devices, counts) = peers.iter().map(|&(peer, layers)| (rpc.device(peer), layers as f32)).unzip();
        }
        if devices.contains(&null_mut()) {
            return Err(failure("another rank offers no device"));
        }
        if !on_cpu {
            // SAFETY: the back end is live, and its device outlives it.
            devices.push(unsafe { sys::ggml_backend_get_device(device.backend) });
            counts.push(remote.map_or(1, |remote| remote.own) as f32);
        }
        devices.push(null_mut());
        // The head counts as one more layer.
        if let Some((last, remote)) = counts.last_mut().zip(remote) {
            *last += (remote.unused + 1) as f32;
        }
        let offloaded = if on_cpu { counts.iter().sum::<f32>() as i32 } else { -1 };

        log::take_error();
        // libllama takes its CPU from there.
        drop(registry::lock());
        // SAFETY: the path and the lists are terminated or of the length that libllama reads, and outlive the call.
        // It keeps the pointer to the overrides and later reads their first entry, so those are leaked.
        let model = unsafe {
            sys::llama_backend_init();
            counts.resize(counts.len().max(sys::llama_max_devices()), 0.0);
            let mut parameters = sys::llama_model_default_params();
            parameters.devices = devices.as_mut_ptr();
            parameters.n_gpu_layers = offloaded;
            parameters.split_mode = sys::LLAMA_SPLIT_MODE_LAYER;
            parameters.tensor_split = counts.as_ptr();
            parameters.load_mode = sys::LLAMA_LOAD_MODE_NONE;
            parameters.lazy_mode = sys::LLAMA_LAZY_MODE_OFF;
            parameters.progress_callback = Some(report);
            parameters.progress_callback_user_data = (&raw const progress).cast_mut().cast();
            if on_cpu && remote.is_some() {
                let rule = |pattern, buft| sys::llama_model_tensor_buft_override { pattern, buft };
                let rules =
                    [rule(HEAD_TENSORS.as_ptr(), sys::ggml_backend_cpu_buffer_type()), rule(null(), null_mut())];
                parameters.tensor_buft_overrides = Box::leak(Box::new(rules)).as_ptr();
            }
            pyrosome_llama_load(path.as_ptr(), &parameters)
        };
        NonNull::new(model).map(Self).ok_or_else(|| LlamaError::Load(log::take_error()))
    }

    pub fn vocabulary(&self) -> usize {
        // SAFETY: the model is live, and owns its vocabulary.
        unsafe { sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(self.0.as_ptr())) }.try_into().unwrap_or(0)
    }

    /// The length of a hidden state that it gives out.
    pub fn hidden(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_embd_out(self.0.as_ptr()) }.try_into().unwrap_or(0)
    }

    pub fn layers(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_layer(self.0.as_ptr()) }.try_into().unwrap_or(0)
    }

    /// Whether some layers keep a state, which unlike keys and values cannot be taken back to an earlier token.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_is_recurrent(self.0.as_ptr()) || sys::llama_model_is_hybrid(self.0.as_ptr()) }
    }
}

impl Drop for LlamaModel {
    fn drop(&mut self) {
        // SAFETY: the model is live, and a context frees itself before the model that it owns.
        unsafe { sys::llama_model_free(self.0.as_ptr()) }
    }
}
