//! Lasting memory through which the host and a device's graphs exchange data.
//!
//! On a GPU a port has a pinned twin in RAM, and copies between the two are queued like graphs. Where the host can
//! address the device's memory there is no twin and nothing to copy.

use crate::memory::padded_size;
use crate::tensor::Buffer;
use crate::{Device, Error, Kind, Tensor};
use llama_cpp_sys_2 as sys;
use std::cell::{Cell, RefCell, RefMut};
use std::ops::{Deref, Range};
use std::rc::Rc;

/// More than any back end's alignment.
const FIELD_PADDING: usize = 256;

/// Who may touch a port's memory.
pub(crate) struct Access {
    /// The port as one tensor.
    whole: Tensor,
    /// Where the host finds its bytes.
    host: *mut u8,
    _twin: Option<Buffer>,
    /// Borrowed while the host looks at them.
    loan: RefCell<()>,
    /// The last queued work that uses it.
    work: Cell<u64>,
}

impl Access {
    /// Must come before any work that uses the port is queued.
    pub(crate) fn queue(self: &Rc<Self>, device: &Device) {
        assert!(self.loan.try_borrow_mut().is_ok(), "the host still holds a port");
        self.work.set(device.note_queued(self.clone()));
    }
}

/// A tensor in a port. Clones share it.
#[derive(Clone)]
pub struct Field {
    tensor: Tensor,
    access: Rc<Access>,
    offset: usize,
}

/// Deals out the memory of a port. Several layouts may share one, and their fields then overlap.
pub struct Port {
    access: Rc<Access>,
    buffer_type: sys::ggml_backend_buffer_type_t,
    used: usize,
}

impl Device {
    /// A port with room for `bytes` in up to `fields` fields.
    pub fn port(&self, bytes: usize, fields: usize) -> Result<Port, Error> {
        let whole = self.tensor(Kind::I32, [(bytes + fields * FIELD_PADDING).div_ceil(4), 1, 1])?;
        // SAFETY: the back end is live, and its device and buffer types are statics of ggml.
        let twin_type = unsafe {
            let pinned = sys::ggml_backend_dev_host_buffer_type(sys::ggml_backend_get_device(self.backend));
            if pinned.is_null() { sys::ggml_backend_cpu_buffer_type() } else { pinned }
        };
        let twin = (!self.is_addressable).then(|| Buffer::new(twin_type, whole.bytes())).transpose()?;
        // SAFETY: the buffer is live.
        let host =
            twin.as_ref().map_or(whole.address(), |twin| unsafe { sys::ggml_backend_buffer_get_base(twin.0) }.cast());
        let access = Access { whole, host, _twin: twin, loan: RefCell::default(), work: Cell::new(0) };
        Ok(Port { access: Rc::new(access), buffer_type: self.memory.plain, used: 0 })
    }

    /// A port with just this field.
    pub fn field(&self, kind: Kind, shape: [usize; 3]) -> Result<Field, Error> {
        Ok(self.port(padded_size(self.memory.plain, kind, shape), 0)?.field(kind, shape))
    }
}

impl Port {
    /// Another layout of the same memory, with no fields yet.
    pub fn anew(&self) -> Self {
        Self { access: self.access.clone(), used: 0, ..*self }
    }

    /// The next field, for which there must be room.
    pub fn field(&mut self, kind: Kind, shape: [usize; 3]) -> Field {
        let (access, offset) = (self.access.clone(), self.used);
        self.used += padded_size(self.buffer_type, kind, shape);
        Field {
            tensor: Tensor { access: Some(access.clone()), ..access.whole.part(kind, shape, offset) },
            access,
            offset,
        }
    }

    /// All the fields so far with their padding, as one of words, to copy them in one go.
    pub fn fields(&self) -> Field {
        self.anew().field(Kind::I32, [self.used.min(self.access.whole.bytes()) / 4, 1, 1])
    }
}

impl Deref for Field {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl Field {
    /// The host's view of it. Waits for the device if queued work uses the port, of which one field is lent at a time.
    pub fn host<T: bytemuck::Pod>(&self, device: &Device) -> RefMut<'_, [T]> {
        if !device.is_done(self.access.work.get()) {
            device.wait();
        }
        RefMut::map(self.access.loan.borrow_mut(), |()| {
            // SAFETY: the field lies inside the port, no queued work uses that, and the loan keeps new work and other
            // views away.
            bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.host_address(), self.bytes()) })
        })
    }

    pub(crate) fn host_address(&self) -> *mut u8 {
        self.access.host.wrapping_add(self.offset)
    }

    /// Where it starts in its port.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Queues a copy of these bytes of it from the host to the device.
    pub fn upload(&self, device: &Device, bytes: Range<usize>) {
        if let Some((whole, host, offset)) = self.queue_copy(device, &bytes) {
            // SAFETY: the range lies inside both memories, which stay, untouched by the host, until the copy is done.
            unsafe { sys::ggml_backend_tensor_set_async(device.backend, whole, host.cast(), offset, bytes.len()) }
        }
    }

    /// Queues a copy of these bytes of it from the device to the host.
    pub fn download(&self, device: &Device, bytes: Range<usize>) {
        if let Some((whole, host, offset)) = self.queue_copy(device, &bytes) {
            // SAFETY: as for `upload`.
            unsafe { sys::ggml_backend_tensor_get_async(device.backend, whole, host.cast(), offset, bytes.len()) }
        }
    }

    pub fn upload_all(&self, device: &Device) {
        self.upload(device, 0..self.bytes());
    }

    pub fn download_all(&self, device: &Device) {
        self.download(device, 0..self.bytes());
    }

    fn queue_copy(&self, device: &Device, bytes: &Range<usize>) -> Option<(*mut sys::ggml_tensor, *mut u8, usize)> {
        assert!(bytes.end <= self.bytes(), "access past the end of a field");
        assert_eq!(self.on_gpu, device.is_gpu(), "a field of another device");
        (!device.is_addressable && !bytes.is_empty()).then(|| {
            self.access.queue(device);
            (self.access.whole.raw, self.host_address().wrapping_add(bytes.start), self.offset + bytes.start)
        })
    }
}
