//! Graphs cut into segments, which are built once and computed many times.
//!
//! All segments of all graphs share the device's scratch memory. So a segment's inputs are written just
//! before it is computed, and its outputs are read before the next one.
//!
//! A graph runs where its lasting tensors lie: on the device that it is given, or on that GPU's CPU.

use crate::context::{Context, RawTensor, new_tensor, tensor_overhead};
use crate::fallback::{self, Stretch};
use crate::{Device, Error, Indices, Kind, Node, Tensor};
use llama_cpp_sys_2 as sys;
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

const TENSORS_PER_CONTEXT: usize = 256;
/// More than any one operation describes.
const TENSORS_PER_OP: usize = 4;

#[derive(Clone, Copy)]
pub struct Segment(usize);
#[derive(Clone, Copy, PartialEq)]
pub struct Input(usize);
#[derive(Clone, Copy)]
pub struct Output(usize);

struct Port {
    tensor: RawTensor,
    segment: usize,
    /// For an input of indices, what they must stay below.
    bound: Option<usize>,
}

#[derive(Default)]
struct Parts {
    nodes: Vec<Context>,
    segments: Vec<(Context, *mut sys::ggml_cgraph)>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    used: Vec<Tensor>,
}

#[derive(Default)]
pub struct Builder {
    parts: RefCell<Parts>,
    /// An upper bound on the tensors in the open segment.
    open_tensors: Cell<usize>,
}

impl Builder {
    /// A context with room for one more operation.
    pub(crate) fn context(&self) -> *mut sys::ggml_context {
        let nodes = &mut self.parts.borrow_mut().nodes;
        if nodes.last().is_none_or(|last| last.free_bytes() < TENSORS_PER_OP * tensor_overhead()) {
            nodes.push(Context::for_tensors(TENSORS_PER_CONTEXT));
        }
        self.open_tensors.set(self.open_tensors.get() + TENSORS_PER_OP);
        nodes[nodes.len() - 1].0
    }

    pub(crate) fn wrap(&self, raw: RawTensor) -> Node<'_> {
        Node { raw, builder: self, segment: self.open_segment() }
    }

    pub(crate) fn open_segment(&self) -> usize {
        self.parts.borrow().segments.len()
    }

    pub(crate) fn keep(&self, tensor: &Tensor) -> RawTensor {
        self.parts.borrow_mut().used.push(tensor.clone());
        self.open_tensors.set(self.open_tensors.get() + 1);
        tensor.raw
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_in_ram(&self) -> bool {
        self.parts.borrow().used.last().is_some_and(|tensor| !tensor.on_gpu)
    }

    /// A lasting tensor as an operand in the open segment.
    pub fn node(&self, tensor: &Tensor) -> Node<'_> {
        assert!(!tensor.is_repacked(), "a repacked tensor can only be multiplied by");
        self.wrap(self.keep(tensor))
    }

    fn port(&self, kind: Kind, shape: [usize; 3], bound: Option<usize>) -> (Input, Node<'_>) {
        // SAFETY: `context` has room, and the new tensor is ours to mark.
        let tensor = unsafe {
            let tensor = new_tensor(self.context(), kind, shape);
            sys::ggml_set_input(tensor);
            tensor
        };
        let node = self.wrap(tensor);
        let inputs = &mut self.parts.borrow_mut().inputs;
        inputs.push(Port { tensor, segment: node.segment, bound });
        (Input(inputs.len() - 1), node)
    }

    /// `f32` values that the caller supplies each time the open segment runs.
    pub fn input(&self, shape: [usize; 3]) -> (Input, Node<'_>) {
        self.port(Kind::F32, shape, None)
    }

    /// `i32` indices below `bound` that the caller supplies each time the open segment runs.
    pub fn index_input(&self, shape: [usize; 3], bound: usize) -> (Input, Indices<'_>) {
        let (input, node) = self.port(Kind::I32, shape, Some(bound));
        (input, Indices { node, bound })
    }

    /// Makes `node` a result of the open segment.
    pub fn output(&self, node: Node<'_>) -> Output {
        assert!(std::ptr::eq(node.builder, self), "a node of another graph");
        // The allocator would reuse the memory under a view.
        let tensor = if node.is_view() { node.contiguous() } else { node }.operand();
        // SAFETY: the description lives as long as the builder.
        unsafe { sys::ggml_set_output(tensor) };
        let outputs = &mut self.parts.borrow_mut().outputs;
        outputs.push(Port { tensor, segment: node.segment, bound: None });
        Output(outputs.len() - 1)
    }

    /// Ends the open segment. Its nodes cannot be used after this.
    pub fn cut(&self) -> Segment {
        let mut parts = self.parts.borrow_mut();
        let segment = parts.segments.len();
        let size = self.open_tensors.take() + 1;
        // SAFETY: the context is sized for a graph of `size` tensors, and all of them are live.
        let (context, graph) = unsafe {
            let context = Context::new(sys::ggml_graph_overhead_custom(size, false));
            let graph = sys::ggml_new_graph_custom(context.0, size, false);
            // Inputs too, so that one which nothing reads still gets memory.
            for port in parts.inputs.iter().chain(&parts.outputs).filter(|port| port.segment == segment) {
                sys::ggml_build_forward_expand(graph, port.tensor);
            }
            (context, graph)
        };
        parts.segments.push((context, graph));
        Segment(segment)
    }

    pub fn finish(self) -> Graph {
        let parts = self.parts.into_inner();
        let in_ram = parts.used.iter().any(|tensor| !tensor.on_gpu);
        assert!(parts.used.iter().all(|tensor| tensor.on_gpu != in_ram), "a graph spans two pools of memory");
        let (stretches, placed_under, last_run) = Default::default();
        Graph { parts, in_ram, stretches, placed_under, last_run }
    }
}

pub struct Graph {
    parts: Parts,
    in_ram: bool,
    /// On a GPU, by segment: its parts, if some of it must run on the CPU.
    stretches: RefCell<Vec<Vec<Stretch>>>,
    placed_under: RefCell<Rc<()>>,
    /// The segment computed last, and the device's count of runs after it.
    last_run: Cell<Option<(usize, u64)>>,
}

impl Graph {
    fn device<'d>(&self, given: &'d Device) -> &'d Device {
        if self.in_ram { given.host() } else { given }
    }

    fn is_placed(&self, device: &Device) -> bool {
        Rc::ptr_eq(&self.placed_under.borrow(), &device.scratch_token.borrow())
    }

    /// Gives every node an address in the device's scratch memory, growing it if need be.
    fn place(&self, device: &Device) -> Result<(), Error> {
        // SAFETY: the descriptions are live and ours. Addresses from an earlier placement are cleared first,
        // and a new token marks other graphs as stale whenever the scratch memory may have moved.
        unsafe {
            for tensor in self.parts.nodes.iter().flat_map(Context::tensors) {
                ((*tensor).data, (*tensor).buffer) = (null_mut(), null_mut());
            }
            let graphs = || self.parts.segments.iter().map(|&(_, graph)| graph);
            let size = || sys::ggml_gallocr_get_buffer_size(device.scratch, 0);
            let before = size();
            let reserved = graphs().all(|graph| sys::ggml_gallocr_reserve(device.scratch, graph));
            if !reserved || size() != before {
                device.scratch_token.take();
            }
            // Reserving again makes ggml plan each segment, where it would reuse the plan of one that looks alike.
            let allocate = |graph| {
                sys::ggml_gallocr_reserve(device.scratch, graph) && sys::ggml_gallocr_alloc_graph(device.scratch, graph)
            };
            if !reserved || !graphs().all(allocate) {
                return Err(Error::ComputeMemory);
            }
            if device.is_gpu() {
                self.stretches
                    .replace(graphs().map(|graph| fallback::stretches(device, graph)).collect::<Result<_, _>>()?);
            }
        }
        self.placed_under.replace(device.scratch_token.borrow().clone());
        Ok(())
    }

    /// Computes one segment, given the bytes of each of its inputs.
    pub fn run(&self, device: &Device, segment: Segment, inputs: &[(Input, &[u8])]) -> Result<(), Error> {
        let device = self.device(device);
        if !self.is_placed(device) {
            self.place(device)?;
        }
        device.runs.set(device.runs.get() + 1);
        for (index, port) in self.parts.inputs.iter().enumerate().filter(|(_, port)| port.segment == segment.0) {
            let (_, bytes) = inputs.iter().find(|(input, _)| input.0 == index).expect("every input is supplied");
            if let Some(bound) = port.bound {
                let mut indices = bytes.as_chunks().0.iter().map(|&bytes| i32::from_ne_bytes(bytes));
                if let Some(index) = indices.find(|&index| index < 0 || index as usize >= bound) {
                    return Err(Error::Index { index, bound });
                }
            }
            // SAFETY: the tensor is placed, and the length is checked.
            unsafe {
                assert_eq!(bytes.len(), sys::ggml_nbytes(port.tensor), "an input has the wrong size");
                sys::ggml_backend_tensor_set(port.tensor, bytes.as_ptr().cast(), 0, bytes.len());
            }
        }
        // SAFETY: every node is placed in live scratch memory, and `used` keeps the other operands alive.
        let status = unsafe {
            match self.stretches.borrow().get(segment.0).filter(|stretches| !stretches.is_empty()) {
                None => sys::ggml_backend_graph_compute(device.backend, self.parts.segments[segment.0].1),
                Some(stretches) => {
                    let mut statuses = stretches.iter().map(|stretch| stretch.compute(device));
                    statuses.find(|&status| status != sys::GGML_STATUS_SUCCESS).unwrap_or(sys::GGML_STATUS_SUCCESS)
                }
            }
        };
        self.last_run.set(Some((segment.0, device.runs.get())));
        if status == sys::GGML_STATUS_SUCCESS { Ok(()) } else { Err(Error::Compute(status)) }
    }

    /// Replaces `values` with an output of the segment that the device computed last.
    pub fn read<T: bytemuck::Pod>(&self, device: &Device, output: Output, values: &mut Vec<T>) {
        let (device, port) = (self.device(device), &self.parts.outputs[output.0]);
        let fresh = self.last_run.get() == Some((port.segment, device.runs.get()));
        assert!(fresh && self.is_placed(device), "an output was overwritten before it was read");
        // SAFETY: the tensor is placed, `values` is at least as long as the copy, and any bits are a valid `T`.
        unsafe {
            let bytes = sys::ggml_nbytes(port.tensor);
            values.resize(bytes.div_ceil(size_of::<T>()), T::zeroed());
            sys::ggml_backend_tensor_get(port.tensor, values.as_mut_ptr().cast(), 0, bytes);
        }
    }
}
