//! A finished graph, which is placed in the device's scratch memory once and computed many times.

use crate::builder::{Described, Description};
use crate::context::{Context, new_tensor};
use crate::device::Target;
use crate::fallback::{self, Subgraph};
use crate::{Device, Error, Kind, Segment};
use llama_cpp_sys_2 as sys;
use std::cell::RefCell;
use std::ptr::null_mut;
use std::rc::Rc;

/// Smaller graphs may fragment the scratch memory more than the largest, so it is grown by this part.
const MARGIN_DIVISOR: usize = 8;

unsafe extern "C" {
    fn pyrosome_graph_optimize(
        backend: sys::ggml_backend_t,
        graph: *mut sys::ggml_cgraph,
        context: *mut *mut sys::ggml_context,
    ) -> *mut sys::ggml_cgraph;
}

/// Clones share it.
#[derive(Clone)]
pub struct Graph(Rc<Parts>);

struct Parts {
    target: Target,
    description: Description,
    /// By segment: the graph by which its memory is allocated.
    lifetimes: Vec<*mut sys::ggml_cgraph>,
    allocation: RefCell<Allocation>,
}

#[derive(Default)]
struct Allocation {
    scratch_token: Rc<()>,
    /// By segment.
    subgraphs: Vec<Vec<Subgraph>>,
}

impl Graph {
    pub(crate) fn new(target: Target, mut description: Description, may_reorder: bool) -> Self {
        let optimize = |&Described { graph, .. }: &Described| {
            let mut context = null_mut();
            if !may_reorder {
                return graph;
            }
            // SAFETY: the graph is live and not yet placed, and the context that it may get is kept with it.
            let lifetimes = unsafe { pyrosome_graph_optimize(target.backend, graph, &mut context) };
            description.nodes.extend((!context.is_null()).then(|| Context(context)));
            lifetimes
        };
        let lifetimes = description.segments.iter().map(optimize).collect();
        Self(Rc::new(Parts { target, description, lifetimes, allocation: RefCell::default() }))
    }

    /// Gives every node an address in the device's scratch memory, unless it has one. It grows that memory if need be,
    /// and fails if the device cannot compute the graph.
    pub fn place(&self, device: &Device) -> Result<(), Error> {
        let Parts { target, description, lifetimes, allocation } = &*self.0;
        assert!(*target == device.target(), "a graph of another device");
        if Rc::ptr_eq(&allocation.borrow().scratch_token, &device.scratch_token.borrow()) {
            return Ok(());
        }
        // SAFETY: the descriptions are live and ours, and no queued work reads those of a stale graph. Addresses from an earlier
        // allocation are cleared first.
        unsafe {
            // A segment that moves the scratch memory leaves those before it stale.
            loop {
                let token = device.scratch_token.borrow().clone();
                for tensor in description.nodes.iter().flat_map(Context::tensors) {
                    ((*tensor).data, (*tensor).buffer) = (null_mut(), null_mut());
                }
                for &graph in lifetimes.iter().filter(|&&graph| sys::ggml_graph_n_nodes(graph) > 0) {
                    // Reserving makes ggml plan each segment, where it would reuse the plan of one that looks alike.
                    device.reserve(graph)?;
                    sys::ggml_gallocr_alloc_graph(device.scratch, graph).then_some(()).ok_or(Error::ComputeMemory)?;
                }
                if Rc::ptr_eq(&token, &device.scratch_token.borrow()) {
                    let subgraphs =
                        description.segments.iter().map(|segment| fallback::subgraphs(device, segment.graph));
                    allocation
                        .replace(Allocation { scratch_token: token, subgraphs: subgraphs.collect::<Result<_, _>>()? });
                    return Ok(());
                }
            }
        }
    }

    /// Queues one segment. On a CPU it is then done.
    pub fn run(&self, device: &Device, segment: Segment) -> Result<(), Error> {
        self.place(device)?;
        let Described { ports, bounds, .. } = &self.0.description.segments[segment.0];
        for (field, bound) in bounds {
            // SAFETY: the field lies in host memory, to which a device writes only what the host asks for.
            let indices = unsafe { std::slice::from_raw_parts(field.host_address().cast::<i32>(), field.bytes() / 4) };
            if let Some(&index) = indices.iter().find(|&&index| index < 0 || index as usize >= *bound) {
                return Err(Error::Index { index, bound: *bound });
            }
        }
        for subgraph in &self.0.allocation.borrow().subgraphs[segment.0] {
            device.make_ready();
            ports.iter().for_each(|port| port.queue(device));
            device.note_queued(self.0.clone());
            // SAFETY: every node is placed in live scratch memory, and the device keeps the graph and its operands.
            match unsafe { subgraph.compute(device) } {
                sys::GGML_STATUS_SUCCESS => {}
                status => return Err(Error::Compute(status)),
            }
        }
        Ok(())
    }
}

impl Device {
    fn scratch_bytes(&self) -> usize {
        // SAFETY: the allocator is live, and has one buffer.
        unsafe { sys::ggml_gallocr_get_buffer_size(self.scratch, 0) }
    }

    /// Plans the memory of `graph`, which must be live, and grows the scratch memory to hold it.
    unsafe fn reserve(&self, graph: *mut sys::ggml_cgraph) -> Result<(), Error> {
        // Queued work must not lose its memory. After `settle_scratch` that is rare, so a trial finds out first.
        if self.is_busy() {
            let mut needed = 0;
            // SAFETY: the trial only reads the graph, and allocates nothing on the device.
            unsafe {
                let trial = sys::ggml_gallocr_new(self.memory.plain);
                sys::ggml_gallocr_reserve_n_size(trial, graph, std::ptr::null(), std::ptr::null(), &mut needed);
                sys::ggml_gallocr_free(trial);
            }
            if needed > self.scratch_bytes().min(self.largest_buffer()) {
                self.wait();
            }
        }
        let before = self.scratch_bytes();
        // SAFETY: the caller vouches for the graph. A new token marks all allocations as stale if the memory moves.
        let is_reserved = unsafe { sys::ggml_gallocr_reserve(self.scratch, graph) };
        if !is_reserved || self.scratch_bytes() != before {
            self.scratch_token.take();
        }
        is_reserved.then_some(()).ok_or(Error::ComputeMemory)
    }

    /// Adds a margin to the scratch memory once the largest graphs have been placed, so that it need not grow again.
    pub fn settle_scratch(&self) -> Result<(), Error> {
        let bytes = self.scratch_bytes() + self.scratch_bytes() / MARGIN_DIVISOR;
        // Past this size it comes in several buffers, and one tensor cannot stand for them.
        if bytes == 0 || bytes > self.largest_buffer() {
            return Ok(());
        }
        // SAFETY: the context has room for the tensor and its graph, which is planned and never computed.
        unsafe {
            let context = Context::new(crate::context::tensor_overhead() + sys::ggml_graph_overhead_custom(1, false));
            let graph = sys::ggml_new_graph_custom(context.0, 1, false);
            sys::ggml_graph_add_node(graph, new_tensor(context.0, Kind::I32, [bytes / 4, 1, 1]));
            self.reserve(graph)
        }
    }
}
