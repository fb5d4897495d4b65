//! Describes a graph, cut into segments. A segment reads lasting tensors and stores its results in them, so that all
//! segments of all graphs can share the device's scratch memory.

use crate::context::{Context, RawTensor, tensor_overhead};
use crate::device::Target;
use crate::port::Access;
use crate::{Device, Field, Graph, Indices, Kind, Node, Tensor};
use llama_cpp_sys_2 as sys;
use std::cell::RefCell;
use std::rc::Rc;

const TENSORS_PER_CONTEXT: usize = 256;
/// More than any one operation describes.
const TENSORS_PER_OP: usize = 4;

#[derive(Clone, Copy)]
pub struct Segment(pub(crate) usize);

/// A segment as it was described.
pub(crate) struct Described {
    pub graph: *mut sys::ggml_cgraph,
    pub ports: Vec<Rc<Access>>,
    /// Fields of indices, each with what they must stay below.
    pub bounds: Vec<(Field, usize)>,
    _owner: Context,
}

#[derive(Default)]
pub(crate) struct Description {
    pub nodes: Vec<Context>,
    pub segments: Vec<Described>,
    used: Vec<Tensor>,
}

#[derive(Default)]
struct Open {
    nodes: Vec<RawTensor>,
    /// What it computes, in order.
    roots: Vec<RawTensor>,
    ports: Vec<Rc<Access>>,
    bounds: Vec<(Field, usize)>,
    /// An upper bound on its tensors.
    size: usize,
}

pub struct Builder {
    pub(crate) target: Target,
    description: RefCell<Description>,
    open: RefCell<Open>,
}

impl Builder {
    pub fn new(device: &Device) -> Self {
        Self { target: device.target(), description: RefCell::default(), open: RefCell::default() }
    }

    pub fn is_for_gpu(&self) -> bool {
        self.target.is_gpu
    }

    /// A context with room for one more operation.
    pub(crate) fn context(&self) -> *mut sys::ggml_context {
        let nodes = &mut self.description.borrow_mut().nodes;
        if nodes.last().is_none_or(|last| last.free_bytes() < TENSORS_PER_OP * tensor_overhead()) {
            nodes.push(Context::for_tensors(TENSORS_PER_CONTEXT));
        }
        self.open.borrow_mut().size += TENSORS_PER_OP;
        nodes[nodes.len() - 1].0
    }

    pub(crate) fn wrap(&self, raw: RawTensor) -> Node<'_> {
        self.open.borrow_mut().nodes.push(raw);
        Node { raw, builder: self, segment: self.open_segment() }
    }

    pub(crate) fn open_segment(&self) -> usize {
        self.description.borrow().segments.len()
    }

    pub(crate) fn keep(&self, tensor: &Tensor) -> RawTensor {
        assert_eq!(tensor.on_gpu, self.target.is_gpu, "a graph spans two pools of memory");
        self.description.borrow_mut().used.push(tensor.clone());
        let open = &mut *self.open.borrow_mut();
        let is_new = |access: &&Rc<Access>| !open.ports.iter().any(|known| Rc::ptr_eq(known, access));
        open.ports.extend(tensor.access.as_ref().filter(is_new).cloned());
        open.size += 1;
        tensor.raw
    }

    /// A lasting tensor as an operand in the open segment.
    pub fn node(&self, tensor: &Tensor) -> Node<'_> {
        assert!(!tensor.is_repacked(), "a repacked tensor can only be multiplied by");
        self.wrap(self.keep(tensor))
    }

    /// The same for `i32` indices that the host supplies. The segment fails unless they are below `bound`.
    pub fn indices(&self, field: &Field, bound: usize) -> Indices<'_> {
        assert_eq!(field.kind(), Kind::I32);
        self.open.borrow_mut().bounds.push((field.clone(), bound));
        Indices { node: self.node(field), bound }
    }

    /// Has the open segment compute `node` before anything that is named later. Fusions match only some orders.
    pub fn compute(&self, node: Node<'_>) {
        assert!(std::ptr::eq(node.builder, self), "a node of another graph");
        let raw = node.operand();
        self.open.borrow_mut().roots.push(raw);
    }

    /// Has the open segment put `node` into `target`, a contiguous part of a lasting tensor, at any time after what
    /// `node` depends on. Its operation writes there directly if it can, which spares a copy.
    pub fn store<'g>(&'g self, node: Node<'g>, target: Node<'g>) {
        // SAFETY: the descriptions are live and ours, and not yet placed. An operation is pointed at the target only
        // if that has all the room which it needs.
        unsafe {
            let (raw, to) = (target.beside(node), target.operand());
            let (base, offset) = if target.is_view() { ((*to).view_src, (*to).view_offs) } else { (to, 0) };
            assert!(
                !(*base).buffer.is_null() && sys::ggml_is_contiguous(to),
                "a result needs lasting, contiguous room"
            );
            assert!(node.kind() == target.kind() && sys::ggml_nelements(raw) == sys::ggml_nelements(to));
            if raw == to {
                return;
            }
            let result = if (*raw).op == sys::GGML_OP_RESHAPE { (*raw).src[0] } else { raw };
            // Some kernels use the memory behind their result.
            let is_direct = (*result).view_src.is_null()
                && (*result).op != sys::GGML_OP_NONE
                && sys::ggml_backend_buft_get_alloc_size(self.target.buffer_type, result) == sys::ggml_nbytes(result)
                && offset.is_multiple_of(self.target.view_alignment);
            if !is_direct {
                return self.compute(node.copy_to(target));
            }
            let open = &mut *self.open.borrow_mut();
            for &later in open.nodes.iter().rev().take_while(|&&later| later != result) {
                if (*later).view_src == result {
                    ((*later).view_src, (*later).view_offs) = (base, (*later).view_offs + offset);
                }
            }
            ((*result).view_src, (*result).view_offs) = (base, offset);
            open.roots.extend([base, raw]);
        }
    }

    /// Ends the open segment. Its nodes cannot be used after this.
    pub fn cut(&self) -> Segment {
        let Open { roots, ports, bounds, size, .. } = self.open.take();
        // SAFETY: the context is sized for a graph of that many tensors, and all of them are live.
        let (context, graph) = unsafe {
            let context = Context::new(sys::ggml_graph_overhead_custom(size + 1, false));
            let graph = sys::ggml_new_graph_custom(context.0, size + 1, false);
            roots.into_iter().for_each(|root| sys::ggml_build_forward_expand(graph, root));
            (context, graph)
        };
        let segments = &mut self.description.borrow_mut().segments;
        segments.push(Described { graph, ports, bounds, _owner: context });
        Segment(segments.len() - 1)
    }

    /// A graph whose operations the back end may reorder.
    pub fn finish(self) -> Graph {
        Graph::new(self.target, self.description.into_inner(), true)
    }

    pub(crate) fn finish_in_order(self) -> Graph {
        Graph::new(self.target, self.description.into_inner(), false)
    }
}
