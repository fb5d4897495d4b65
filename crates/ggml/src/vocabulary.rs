//! libllama's tokenizer, on the vocabulary in a GGUF file.

use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, CString};
use std::path::Path;
use std::ptr::{self, NonNull};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct VocabularyError(&'static str);

/// A model loaded without its weights. libllama aborts on some files and texts, so use this in a child process.
pub struct LlamaVocabulary {
    model: NonNull<sys::llama_model>,
    /// Owned by `model`.
    vocab: *const sys::llama_vocab,
}

impl LlamaVocabulary {
    /// libllama explains a failure on standard error.
    pub fn open(path: &Path) -> Result<Self, VocabularyError> {
        crate::log::install();
        let path = CString::new(path.as_os_str().as_encoded_bytes())
            .map_err(|_| VocabularyError("the path holds a NUL byte"))?;
        let mut no_devices: [sys::ggml_backend_dev_t; 1] = [ptr::null_mut()];
        let overrides = splitting_override(&path);
        // SAFETY: the path and both lists are terminated and outlive the call, the only one that reads them.
        let model = unsafe {
            let mut parameters = sys::llama_model_default_params();
            parameters.vocab_only = true;
            parameters.devices = no_devices.as_mut_ptr();
            parameters.kv_overrides = overrides.as_ptr();
            sys::llama_model_load_from_file(path.as_ptr(), parameters)
        };
        let model = NonNull::new(model).ok_or(VocabularyError("libllama cannot load the file"))?;
        // SAFETY: the model is live, and every model has a vocabulary object.
        let vocabulary = Self { model, vocab: unsafe { sys::llama_model_get_vocab(model.as_ptr()) } };
        // SAFETY: `vocab` lives as long as the model.
        if unsafe { sys::llama_vocab_type(vocabulary.vocab) } == sys::LLAMA_VOCAB_TYPE_NONE {
            return Err(VocabularyError("the file has no vocabulary"));
        }
        Ok(vocabulary)
    }

    pub fn size(&self) -> u32 {
        // SAFETY: `vocab` lives as long as `self`.
        unsafe { sys::llama_vocab_n_tokens(self.vocab) }.try_into().unwrap_or(0)
    }

    /// The value of a key that is no array, as text.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        let read = |buffer: &mut [u8]| {
            // SAFETY: the model is live, the key is terminated, and at most the buffer's length is written.
            let length = unsafe {
                sys::llama_model_meta_val_str(
                    self.model.as_ptr(),
                    key.as_ptr(),
                    buffer.as_mut_ptr().cast(),
                    buffer.len(),
                )
            };
            usize::try_from(length).ok()
        };
        let mut text = vec![0; read(&mut [0])? + 1];
        let length = read(&mut text)?;
        Some(String::from_utf8_lossy(text.get(..length)?).into_owned())
    }

    pub fn bos(&self) -> Option<u32> {
        // SAFETY: `vocab` lives as long as `self`.
        unsafe { sys::llama_vocab_bos(self.vocab) }.try_into().ok()
    }

    /// Whether a plain text starts with the BOS token.
    pub fn adds_bos(&self) -> bool {
        // SAFETY: `vocab` lives as long as `self`.
        unsafe { sys::llama_vocab_get_add_bos(self.vocab) }
    }

    pub fn eos(&self) -> Option<u32> {
        // SAFETY: `vocab` lives as long as `self`.
        unsafe { sys::llama_vocab_eos(self.vocab) }.try_into().ok()
    }

    pub fn ends_generation(&self, token: u32) -> bool {
        // SAFETY: `vocab` lives as long as `self`, and the token is in range.
        self.known(token).is_some_and(|token| unsafe { sys::llama_vocab_is_eog(self.vocab, token) })
    }

    /// Whether `tokenize` gives this token only when asked to parse special tokens.
    pub fn is_special(&self, token: u32) -> bool {
        // SAFETY: `vocab` lives as long as `self`, and the token is in range.
        let attributes = self.known(token).map_or(0, |token| unsafe { sys::llama_vocab_get_attr(self.vocab, token) });
        attributes & (sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN) != 0
    }

    /// What the token adds to a text; empty for an unknown one.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let Some(token) = self.known(token) else { return Vec::new() };
        fill(32, |buffer: *mut u8, capacity| {
            // SAFETY: the token is in range, and at most `capacity` bytes are written.
            unsafe { sys::llama_token_to_piece(self.vocab, token, buffer.cast(), capacity, 0, true) }
        })
        .unwrap_or_default()
    }

    /// Adds no BOS or EOS.
    pub fn tokenize(&self, text: &str, parse_special: bool) -> Result<Vec<u32>, VocabularyError> {
        self.tokenize_with(text, false, parse_special)
    }

    /// Adds what the model wants around a plain text.
    pub fn tokenize_framed(&self, text: &str) -> Result<Vec<u32>, VocabularyError> {
        self.tokenize_with(text, true, false)
    }

    fn tokenize_with(&self, text: &str, add_special: bool, parse_special: bool) -> Result<Vec<u32>, VocabularyError> {
        let too_long = || VocabularyError("the text is too long to tokenize");
        let length = i32::try_from(text.len()).map_err(|_| too_long())?;
        fill(length.saturating_add(1), |buffer: *mut u32, capacity| {
            // SAFETY: `length` bytes are read and at most `capacity` tokens written; a token has the layout of u32.
            unsafe {
                sys::llama_tokenize(
                    self.vocab,
                    text.as_ptr().cast(),
                    length,
                    buffer.cast(),
                    capacity,
                    add_special,
                    parse_special,
                )
            }
        })
        .ok_or_else(too_long)
    }

    fn known(&self, token: u32) -> Option<sys::llama_token> {
        token.try_into().ok().filter(|_| token < self.size())
    }
}

impl Drop for LlamaVocabulary {
    fn drop(&mut self) {
        // SAFETY: the model is live and nothing borrows from it.
        unsafe { sys::llama_model_free(self.model.as_ptr()) }
    }
}

/// llama.cpp's converter names Granite 3's splitting rule `refact`, which sets digits apart. Granite's own tokenizer
/// has GPT-2's rule, and so gives other tokens for an indented number. An empty key ends the list.
fn splitting_override(path: &CStr) -> [sys::llama_model_kv_override; 2] {
    const RULE: &CStr = c"tokenizer.ggml.pre";
    // SAFETY: these are integers, and arrays and a union of integers, for which zeros are valid.
    let mut overrides: [sys::llama_model_kv_override; 2] = unsafe { std::mem::zeroed() };
    let Some([architecture, rule]) = read_strings(path, [c"general.architecture", RULE]) else { return overrides };
    if architecture.starts_with(b"granite") && rule == b"refact" {
        let padded = |text: &CStr| std::array::from_fn(|at| text.to_bytes().get(at).map_or(0, |&byte| byte as _));
        overrides[0].tag = sys::LLAMA_KV_OVERRIDE_TYPE_STR;
        overrides[0].key = padded(RULE);
        overrides[0].__bindgen_anon_1.val_str = padded(c"gpt-2");
    }
    overrides
}

/// The values of a GGUF file's keys; empty for one that is no string.
fn read_strings<const N: usize>(path: &CStr, keys: [&CStr; N]) -> Option<[Vec<u8>; N]> {
    // SAFETY: the path and the keys are terminated, a value is read only as its own type, and it is copied before
    // the header is freed.
    unsafe {
        let parameters = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        let header = NonNull::new(sys::gguf_init_from_file(path.as_ptr(), parameters))?.as_ptr();
        let values = keys.map(|key| match sys::gguf_find_key(header, key.as_ptr()) {
            index if index >= 0 && sys::gguf_get_kv_type(header, index) == sys::GGUF_TYPE_STRING => {
                CStr::from_ptr(sys::gguf_get_val_str(header, index)).to_bytes().to_vec()
            }
            _ => Vec::new(),
        });
        sys::gguf_free(header);
        Some(values)
    }
}

/// Calls a function that returns how many items it wrote, or minus the capacity that it needs.
fn fill<T: Clone + Default>(mut capacity: i32, write: impl Fn(*mut T, i32) -> i32) -> Option<Vec<T>> {
    for _ in 0..2 {
        let mut buffer = vec![T::default(); capacity.try_into().ok()?];
        let count = write(buffer.as_mut_ptr(), capacity);
        if let Ok(count) = count.try_into() {
            buffer.truncate(count);
            return Some(buffer);
        }
        capacity = count.checked_neg()?;
    }
    None
}
