// What ggml's scheduler does for a graph and its public interface does not offer.

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include <unordered_map>
#include <vector>

// Lets the back end reorder `graph`. Gives the graph by which memory must be allocated: that one, or a copy in a new
// `context` with further nodes that keep tensors alive for as long as the back end has asked.
extern "C" ggml_cgraph * pyrosome_graph_optimize(ggml_backend_t backend, ggml_cgraph * graph, ggml_context ** context) noexcept {
    using Kept = std::unordered_map<ggml_tensor *, std::vector<ggml_tensor *>>;
    Kept kept_until;
    ggml_backend_graph_optimize_params requests = {
        [](void * kept, ggml_tensor * tensor, ggml_tensor * until) { (*(Kept *) kept)[until].push_back(tensor); }, &kept_until};
    if (backend->iface.graph_optimize) {
        backend->iface.graph_optimize(backend, graph, &requests);
    }
    size_t holders = 0;
    for (const auto & [until, kept] : kept_until) {
        holders += (kept.size() + GGML_MAX_SRC - 1) / GGML_MAX_SRC;
    }
    if (!holders) {
        return graph;
    }
    const size_t size = graph->size + holders;
    *context = ggml_init({ggml_graph_overhead_custom(size, false) + holders * ggml_tensor_overhead(), nullptr, true});
    ggml_cgraph * copy = ggml_new_graph_custom(*context, size, false);
    ggml_graph_cpy(graph, copy);
    copy->n_nodes = 0;
    for (int index = 0; index < graph->n_nodes; index++) {
        ggml_graph_add_node(copy, graph->nodes[index]);
        const auto & kept = kept_until[graph->nodes[index]];
        for (size_t at = 0; at < kept.size(); at++) {
            if (at % GGML_MAX_SRC == 0) {
                ggml_graph_add_node(copy, ggml_view_tensor(*context, kept[at]));
            }
            copy->nodes[copy->n_nodes - 1]->src[at % GGML_MAX_SRC] = kept[at];
        }
    }
    return copy;
}

// Nodes `first` to `end` of `graph`, which are placed. A new id spares CUDA comparing every node on each run.
// `context` needs room for a graph of size 1.
extern "C" ggml_cgraph * pyrosome_graph_part(ggml_context * context, ggml_cgraph * graph, int first, int end) noexcept {
    ggml_cgraph * part = ggml_new_graph_custom(context, 1, false);
    *part = ggml_graph_view(graph, first, end);
    part->uid = ggml_graph_next_uid();
    return part;
}
