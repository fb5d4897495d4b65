//! Operations that a GPU's back end lacks. They run on the CPU, on copies of their operands.

use crate::context::{Context, RawTensor, tensor_overhead};
use crate::gpu::owned;
use crate::{Device, Error};
use llama_cpp_sys_2 as sys;

/// The largest weight or cache that is worth copying for every step.
const MAX_COPIED_BYTES: usize = 16 << 20;

const VIEWS: [sys::ggml_op; 5] =
    [sys::GGML_OP_NONE, sys::GGML_OP_VIEW, sys::GGML_OP_RESHAPE, sys::GGML_OP_PERMUTE, sys::GGML_OP_TRANSPOSE];
/// Vulkan claims to support the others whatever their operands' addresses, and then aborts on a misaligned view.
const TAKE_ANY_ADDRESS: [sys::ggml_op; 12] = [
    sys::GGML_OP_CPY,
    sys::GGML_OP_ADD,
    sys::GGML_OP_MUL,
    sys::GGML_OP_DIV,
    sys::GGML_OP_SCALE,
    sys::GGML_OP_CONT,
    sys::GGML_OP_CONCAT,
    sys::GGML_OP_GLU,
    sys::GGML_OP_ROPE,
    sys::GGML_OP_RMS_NORM,
    sys::GGML_OP_SUM_ROWS,
    sys::GGML_OP_SET_ROWS,
];

unsafe extern "C" {
    fn pyrosome_graph_part(
        context: *mut sys::ggml_context,
        graph: *mut sys::ggml_cgraph,
        first: i32,
        end: i32,
    ) -> *mut sys::ggml_cgraph;
}

/// A run of a segment's operations that its device computes, or one that it lacks.
pub(crate) enum Subgraph {
    Own { graph: *mut sys::ggml_cgraph, _owner: Context },
    Cpu(RawTensor),
}

/// `node` must be live.
unsafe fn operands(node: RawTensor) -> impl Iterator<Item = RawTensor> {
    // SAFETY: the caller vouches for it.
    unsafe { (*node).src }.into_iter().filter(|operand| !operand.is_null())
}

/// CUDA's back end, which ROCm's shares, claims recurrent operations of any size and aborts on most.
fn has_kernel(device: &Device, node: &sys::ggml_tensor) -> bool {
    let sizes: &[i64] = match node.op {
        _ if !device.kernels().starts_with("CUDA") && !device.kernels().starts_with("ROCm") => return true,
        sys::GGML_OP_SSM_CONV => &[3, 4, 5, 9, 15],
        sys::GGML_OP_GATED_DELTA_NET => &[16, 32, 64, 128],
        _ => return true,
    };
    // SAFETY: both operations have a second operand, which lives as long as they do: the kernel, or the keys.
    sizes.contains(unsafe { &(*node.src[1]).ne[0] })
}

/// `node` must be live and placed.
unsafe fn is_supported(device: &Device, node: RawTensor) -> bool {
    // SAFETY: these only read the descriptions.
    unsafe {
        let is_aligned = |operand: RawTensor| (*operand).view_offs.is_multiple_of(device.target().view_alignment);
        !device.is_gpu()
            || VIEWS.contains(&(*node).op)
            || (sys::ggml_backend_supports_op(device.backend, node)
                && has_kernel(device, &*node)
                && (TAKE_ANY_ADDRESS.contains(&(*node).op) || operands(node).all(is_aligned)))
    }
}

/// Refuses an operation on a large weight or on much of a cache, and says of any other that it will be slow.
/// `node` must be live and placed.
unsafe fn admit(device: &Device, node: RawTensor) -> Result<(), Error> {
    // SAFETY: these only read the descriptions, and give static strings.
    let (operation, is_costly) = unsafe {
        let describe = |operand: RawTensor| {
            format!("{} rows of {}", owned(sys::ggml_type_name((*operand).type_)).unwrap_or_default(), (*operand).ne[0])
        };
        let is_lasting = |&tensor: &RawTensor| {
            sys::ggml_backend_buffer_get_usage((*tensor).buffer) != sys::GGML_BACKEND_BUFFER_USAGE_COMPUTE
        };
        let mut lasting = operands(node).filter(is_lasting);
        let name = owned(sys::ggml_op_desc(node)).unwrap_or_default();
        let first = if (*node).op == sys::GGML_OP_SET_ROWS { Some(node) } else { operands(node).next() };
        (
            format!("{name} on {}", first.map(describe).unwrap_or_default()),
            lasting.any(|tensor| sys::ggml_nbytes(tensor) > MAX_COPIED_BYTES),
        )
    };
    if is_costly {
        return Err(Error::Unsupported { device: device.name().to_owned(), operation });
    }
    if device.fallbacks.borrow_mut().insert(operation.clone()) {
        eprintln!("{} cannot compute {operation}, so the CPU does, which is slow", device.name());
    }
    Ok(())
}

/// Cuts a segment around what the device lacks. `graph` must be live and placed.
pub(crate) unsafe fn subgraphs(device: &Device, graph: *mut sys::ggml_cgraph) -> Result<Vec<Subgraph>, Error> {
    // SAFETY: the caller vouches for the graph, and each context has room for a part of it.
    unsafe {
        let nodes = (0..sys::ggml_graph_n_nodes(graph)).map(|index| sys::ggml_graph_node(graph, index));
        let nodes: Vec<_> = nodes.map(|node| (node, is_supported(device, node))).collect();
        let mut end = 0;
        let subgraph = |run: &[(RawTensor, bool)]| {
            end += run.len() as i32;
            if let [(node, false)] = *run {
                return admit(device, node).map(|()| Subgraph::Cpu(node));
            }
            let context = Context::new(sys::ggml_graph_overhead_custom(1, false));
            Ok(Subgraph::Own {
                graph: pyrosome_graph_part(context.0, graph, end - run.len() as i32, end),
                _owner: context,
            })
        };
        nodes.chunk_by(|a, b| a.1 && b.1).map(subgraph).collect()
    }
}

impl Subgraph {
    /// Its nodes must be live and placed.
    pub(crate) unsafe fn compute(&self, device: &Device) -> sys::ggml_status {
        // SAFETY: the caller vouches for the nodes.
        unsafe {
            match *self {
                Self::Own { graph, .. } => sys::ggml_backend_graph_compute_async(device.backend, graph),
                Self::Cpu(node) => {
                    device.wait();
                    compute_on_copies(device.host(), node)
                }
            }
        }
    }
}

/// `node` must be live and placed.
unsafe fn compute_on_copies(cpu: &Device, node: RawTensor) -> sys::ggml_status {
    // SAFETY: the context has room for the twins and their graph. Each twin has the strides of its tensor, and a
    // copy of all the bytes that they span, which `copies` keeps until the end.
    unsafe {
        let twins = operands(node).count() + 1;
        let context = Context::new(twins * tensor_overhead() + sys::ggml_graph_overhead_custom(1, false));
        let mut copies: Vec<Vec<u64>> = Vec::new();
        let mut twin = |tensor: RawTensor| {
            let (twin, bytes) = (sys::ggml_dup_tensor(context.0, tensor), sys::ggml_nbytes(tensor));
            let mut copy = vec![0; bytes.div_ceil(size_of::<u64>())];
            ((*twin).nb, (*twin).data) = ((*tensor).nb, copy.as_mut_ptr().cast());
            sys::ggml_backend_tensor_get(tensor, (*twin).data, 0, bytes);
            copies.push(copy);
            twin
        };
        // The result is copied too, since an operation may write only some of it.
        let result = twin(node);
        ((*result).op, (*result).op_params, (*result).flags) = ((*node).op, (*node).op_params, (*node).flags);
        (*result).src = (*node).src.map(|operand| if operand.is_null() { operand } else { twin(operand) });
        let graph = sys::ggml_new_graph_custom(context.0, 1, false);
        sys::ggml_graph_add_node(graph, result);
        let status = sys::ggml_backend_graph_compute(cpu.backend, graph);
        sys::ggml_backend_tensor_set(node, (*result).data, 0, sys::ggml_nbytes(node));
        status
    }
}
