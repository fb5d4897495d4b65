//! The byte streams of ggml's RPC back end, made of messages on the caller's links.
//!
//! The client opens and closes streams to a server one after another. An empty message closes one.

use crate::Device;
use llama_cpp_sys_2 as sys;
use std::cell::Cell;
use std::sync::OnceLock;

const MESSAGE_BYTES: usize = 1 << 20;

/// Ordered messages to and from other ranks. ggml aborts when a stream fails and so hides the cause. These methods
/// therefore do not fail: on a loss they must report it and end the process.
pub trait Links: Send + Sync {
    fn send(&self, peer: usize, message: &[u8]);
    fn receive(&self, peer: usize) -> Vec<u8>;
}

/// The back end knows its servers by name for the life of the process, so a process has one set of links.
static LINKS: OnceLock<&'static dyn Links> = OnceLock::new();

thread_local! {
    /// Whether the last stream that this thread dropped had been closed by its peer.
    static CLOSED_BY_PEER: Cell<bool> = const { Cell::new(false) };
    /// The device that this thread serves, or null.
    static SERVED: Cell<*const Device> = const { Cell::new(std::ptr::null()) };
}

unsafe extern "C" {
    safe fn pyrosome_rpc_device(peer: usize) -> sys::ggml_backend_dev_t;
    fn pyrosome_rpc_serve(backend: sys::ggml_backend_t, peer: usize);
}

/// Proof that the process has links.
#[derive(Clone, Copy)]
pub struct Rpc(());

impl Rpc {
    /// `None` if it was called before.
    pub fn over(links: &'static dyn Links) -> Option<Self> {
        crate::log::install();
        LINKS.set(links).ok().map(Self)
    }

    /// Lends `device` to `peer`, which can then run any code in this process. It returns only on a bad request.
    pub fn serve(self, device: &Device, peer: usize) {
        loop {
            SERVED.set(device);
            // SAFETY: the back end is live, and the borrow of a device that is not `Sync` keeps others off it.
            unsafe { pyrosome_rpc_serve(device.backend, peer) };
            SERVED.set(std::ptr::null());
            if !CLOSED_BY_PEER.get() {
                return;
            }
        }
    }

    /// The device that `peer` serves, or null.
    pub(super) fn device(self, peer: usize) -> sys::ggml_backend_dev_t {
        pyrosome_rpc_device(peer)
    }
}

/// ggml uses a stream from one thread at a time, which is what the `&mut` of the functions below relies on.
struct Stream {
    links: &'static dyn Links,
    peer: usize,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    taken: usize,
    /// The side that wrote first is the client, and only it announces the end.
    is_client: Option<bool>,
    closed: bool,
}

#[unsafe(no_mangle)]
extern "C" fn pyrosome_rpc_open(peer: usize) -> Box<Stream> {
    let links = *LINKS.get().expect("only an Rpc starts a client or a server");
    let (outgoing, incoming) = (Vec::new(), Vec::new());
    Box::new(Stream { links, peer, outgoing, incoming, taken: 0, is_client: None, closed: false })
}

#[unsafe(no_mangle)]
extern "C" fn pyrosome_rpc_close(stream: Box<Stream>) {
    CLOSED_BY_PEER.set(stream.closed);
    if stream.is_client == Some(true) {
        stream.links.send(stream.peer, &[]);
    }
}

#[unsafe(no_mangle)]
extern "C" fn pyrosome_rpc_flush(stream: &mut Stream) {
    if !stream.outgoing.is_empty() {
        stream.links.send(stream.peer, &stream.outgoing);
        stream.outgoing.clear();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pyrosome_rpc_write(stream: &mut Stream, data: *const u8, size: usize) {
    stream.is_client.get_or_insert(true);
    // SAFETY: ggml passes `size` readable bytes. The pointer may be null only when there are none.
    let data = if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, size) } };
    for piece in data.chunks(MESSAGE_BYTES) {
        stream.outgoing.extend_from_slice(piece);
        if stream.outgoing.len() >= MESSAGE_BYTES {
            pyrosome_rpc_flush(stream);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pyrosome_rpc_read(stream: &mut Stream, data: *mut u8, size: usize) -> bool {
    stream.is_client.get_or_insert(false);
    let mut filled = 0;
    while filled < size && !stream.closed {
        if stream.taken == stream.incoming.len() {
            (stream.incoming, stream.taken) = (stream.links.receive(stream.peer), 0);
            stream.closed = stream.incoming.is_empty();
            // SAFETY: it is set only while `serve` borrows the device, and the server reads between its graphs.
            unsafe { SERVED.get().as_ref() }.into_iter().for_each(Device::make_ready);
        }
        let ready = &stream.incoming[stream.taken..];
        let count = ready.len().min(size - filled);
        // SAFETY: ggml passes `size` writable bytes of its own, and `filled + count` stays within them.
        unsafe { data.add(filled).copy_from_nonoverlapping(ready.as_ptr(), count) };
        (filled, stream.taken) = (filled + count, stream.taken + count);
    }
    filled == size
}
