// A ggml back end that looks like a GPU, computes on the CPU, and counts what a real GPU would be charged for.
//
// Queued work is put off until the host waits for it, so a missing wait gives a wrong answer. As on CUDA, blocking
// copies do not wait for the queue, and a queued copy is one only to or from pinned memory.

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include <algorithm>
#include <cstring>
#include <fcntl.h>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

// In the order of `Counts` in lib.rs, which says what each means.
enum { GRAPHS, OPERATIONS, UNREPLAYED, WAITS, BYTES_UP, BYTES_DOWN, ALLOCATIONS, ATTENDED_SLOTS, EXPERT_PRODUCTS, OPTIMIZED,
       FUSED_ROUTERS, FUSED_STORES, FUSED_GATES, FUSED_SUMS, F32_PRODUCTS, BUFFERS_AT_EXIT, COUNTERS };
// Metal's attention uses memory behind its result.
constexpr size_t TAIL_BYTES = 256;
constexpr size_t MEMORY_BYTES = size_t{8} << 30;

struct Gpu {
    ggml_backend_device device = {};
    ggml_backend_buffer_type memory = {}, pinned = {};
    std::string name, lacks, wrong, fails;
    bool is_like_metal = false, has_last_graph_failed = false;
    int buffers = 0;
    int64_t * counters = nullptr;
    std::vector<std::function<void()>> queue;
    std::map<const char *, size_t> pinned_ranges;
    // By a graph's first node, as CUDA keys its recordings.
    std::map<void *, size_t> last_forms;

    void count(int which, int64_t amount = 1) { __atomic_add_fetch(counters + which, amount, __ATOMIC_RELAXED); }

    void wait() {
        count(WAITS, !queue.empty());
        for (auto & work : std::exchange(queue, {})) work();
    }

    void queue_copy(const void * host, size_t size, std::function<void()> copy) {
        const auto next = pinned_ranges.upper_bound((const char *) host);
        const bool is_pinned = next != pinned_ranges.begin() && (const char *) host + size <= std::prev(next)->first + std::prev(next)->second;
        queue.push_back(std::move(copy));
        if (!is_pinned) wait();
    }
};

Gpu & of(ggml_backend_dev_t device) { return *(Gpu *) device->context; }
Gpu & of(ggml_backend_buffer_type_t type) { return of(type->device); }
Gpu & of(ggml_backend_buffer_t buffer) { return of(buffer->buft); }
Gpu & of(ggml_backend_t backend) { return of(backend->device); }

bool is_listed(const std::string & names, const ggml_tensor * node) {
    return ("," + names + ",").find(std::string(",") + ggml_op_name(node->op) + ",") != std::string::npos;
}

bool has_tail(const Gpu & gpu, const ggml_tensor * node) { return gpu.is_like_metal && node->op == GGML_OP_FLASH_ATTN_EXT; }

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_i calls = {};
    calls.free_buffer = [](auto b) { of(b).wait(), of(b).buffers--, of(b).pinned_ranges.erase((char *) b->context), munmap(b->context, b->size + 1); };
    calls.get_base = [](auto b) { return b->context; };
    calls.memset_tensor = [](auto b, auto t, auto value, auto at, auto n) { of(b).count(WAITS), memset((char *) t->data + at, value, n); };
    calls.set_tensor = [](auto b, auto t, auto from, auto at, auto n) {
        if (b->buft == &of(b).memory) of(b).count(WAITS), of(b).count(BYTES_UP, n);
        memcpy((char *) t->data + at, from, n);
    };
    calls.get_tensor = [](auto b, auto t, auto to, auto at, auto n) {
        if (b->buft == &of(b).memory) of(b).count(WAITS), of(b).count(BYTES_DOWN, n);
        memcpy(to, (char *) t->data + at, n);
    };
    calls.clear = [](auto b, auto value) {
        // Fresh pages are zeros that take no memory.
        if (value) memset(b->context, value, b->size);
        else mmap(b->context, b->size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | MAP_FIXED, -1, 0);
    };
    of(type).count(ALLOCATIONS);
    void * base = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return nullptr;
    of(type).buffers++;
    if (type == &of(type).pinned) of(type).pinned_ranges[(char *) base] = size;
    return ggml_backend_buffer_init(type, calls, base, size);
}

// Counts the runs of nodes that CUDA, Metal or Vulkan turn into one kernel, by ggml's own test of such runs.
void count_fusions(Gpu & gpu, const ggml_cgraph * graph, int at) {
    const auto fuses = [&](std::vector<ggml_op> ops, int also_used = 0) {
        const int outputs[] = {at + (int) ops.size() - 1, at + also_used};
        return ggml_can_fuse_subgraph(graph, at, ops.size(), ops.data(), outputs, also_used ? 2 : 1);
    };
    const auto normalized = [](std::vector<ggml_op> ops) {
        ops.insert(ops.end(), {GGML_OP_ARGSORT, GGML_OP_VIEW, GGML_OP_GET_ROWS, GGML_OP_RESHAPE, GGML_OP_SUM_ROWS, GGML_OP_CLAMP, GGML_OP_DIV, GGML_OP_RESHAPE});
        return ops;
    };
    const ggml_tensor * node = graph->nodes[at];
    switch (node->op) {
    case GGML_OP_SOFT_MAX:
        return gpu.count(FUSED_ROUTERS, fuses(normalized({GGML_OP_SOFT_MAX, GGML_OP_RESHAPE}), 3));
    case GGML_OP_UNARY:
        return gpu.count(FUSED_ROUTERS, fuses(normalized({GGML_OP_UNARY, GGML_OP_RESHAPE, GGML_OP_ADD}), 4));
    case GGML_OP_ROPE:
        return gpu.count(FUSED_STORES, fuses({GGML_OP_ROPE, GGML_OP_VIEW, GGML_OP_SET_ROWS}) && graph->nodes[at + 2]->src[1]->type == GGML_TYPE_I64);
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID:
        return gpu.count(FUSED_GATES, fuses({node->op, node->op, GGML_OP_GLU}) || fuses({node->op, GGML_OP_ADD_ID, node->op, GGML_OP_ADD_ID, GGML_OP_GLU}));
    case GGML_OP_MUL:
        if (node->ne[1] >= 2 && node->ne[1] <= 15) {
            std::vector<ggml_op> ops = {GGML_OP_MUL};
            ops.insert(ops.end(), node->ne[1], GGML_OP_VIEW), ops.insert(ops.end(), node->ne[1] - 1, GGML_OP_ADD);
            gpu.count(FUSED_SUMS, fuses(ops));
        }
    default:
        return;
    }
}

void count_graph(Gpu & gpu, const ggml_cgraph * graph) {
    std::string form;
    int operations = 0;
    for (int at = 0; at < graph->n_nodes; at++) {
        const ggml_tensor * node = graph->nodes[at];
        form.append((char *) node, sizeof *node);
        for (const ggml_tensor * source : node->src) {
            if (source) form.append((char *) &source->data, sizeof(void *)).append((char *) source->ne, sizeof source->ne);
        }
        operations += !ggml_op_is_empty(node->op) && !ggml_is_empty(node);
        if (node->op == GGML_OP_FLASH_ATTN_EXT) gpu.count(ATTENDED_SLOTS, node->src[1]->ne[1] * node->src[1]->ne[3]);
        gpu.count(EXPERT_PRODUCTS, node->op == GGML_OP_MUL_MAT_ID);
        gpu.count(F32_PRODUCTS, node->op == GGML_OP_MUL_MAT && node->op_params[0] == GGML_PREC_F32);
        count_fusions(gpu, graph, at);
    }
    const size_t hash = std::hash<std::string>()(form);
    const bool is_replayed = std::exchange(gpu.last_forms[graph->n_nodes ? graph->nodes[0] : nullptr], hash) == hash;
    gpu.count(GRAPHS), gpu.count(OPERATIONS, operations), gpu.count(UNREPLAYED, is_replayed ? 0 : operations);
}

// Runs copies of a graph's nodes on the CPU, and then does to their results what this GPU is set to do.
void run(Gpu & gpu, ggml_backend_t cpu, const std::vector<ggml_tensor *> & nodes) {
    ggml_context * context = ggml_init({ggml_graph_overhead_custom(nodes.size() + 1, false), nullptr, true});
    ggml_cgraph * graph = ggml_new_graph_custom(context, nodes.size() + 1, false);
    for (ggml_tensor * node : nodes) {
        ggml_graph_add_node(graph, node);
        const bool is_wrong = is_listed(gpu.wrong, node) && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node);
        if (is_wrong || has_tail(gpu, node) || node == nodes.back()) {
            GGML_ASSERT(ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS);
            graph->n_nodes = 0;
        }
        for (int64_t at = 0; is_wrong && at < ggml_nelements(node); at += 2) ((float *) node->data)[at] *= -1;
        if (has_tail(gpu, node)) memset((char *) node->data + ggml_nbytes(node), 0xFF, TAIL_BYTES);
    }
    ggml_free(context);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    count_graph(of(backend), graph);
    const auto attends = [](const ggml_tensor * node) { return node->op == GGML_OP_FLASH_ATTN_EXT; };
    Gpu & gpu = of(backend);
    gpu.has_last_graph_failed = !gpu.fails.empty() && std::any_of(graph->nodes, graph->nodes + graph->n_nodes, attends) && !unlink(gpu.fails.c_str());
    while (gpu.has_last_graph_failed && getenv("COUNTING_HANGS")) pause();
    if (gpu.has_last_graph_failed) return GGML_STATUS_SUCCESS;
    // A caller may change or free its descriptions once they are queued.
    auto copies = std::make_shared<std::unordered_map<const ggml_tensor *, ggml_tensor>>();
    const auto copy = [&](const ggml_tensor * tensor) { return &copies->try_emplace(tensor, *tensor).first->second; };
    std::vector<ggml_tensor *> nodes;
    for (int at = 0; at < graph->n_nodes; at++) {
        if (ggml_op_is_empty(graph->nodes[at]->op)) continue;
        nodes.push_back(copy(graph->nodes[at]));
        for (int index = 0; index < GGML_MAX_SRC; index++) {
            if (const ggml_tensor * source = graph->nodes[at]->src[index]) nodes.back()->src[index] = copy(source);
        }
    }
    of(backend).queue.push_back([backend, copies, nodes] { run(of(backend), (ggml_backend_t) backend->context, nodes); });
    return GGML_STATUS_SUCCESS;
}

ggml_backend_dev_t host() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {0xc0, 0x17};
    ggml_backend_i calls = {};
    calls.get_name = [](auto b) { return of(b).name.c_str(); };
    calls.free = [](auto b) { of(b).wait(), ggml_backend_free((ggml_backend_t) b->context), delete b; };
    calls.set_tensor_async = [](auto b, auto t, auto from, auto at, auto n) {
        of(b).count(BYTES_UP, n), of(b).queue_copy(from, n, [=, to = (char *) t->data + at] { memcpy(to, from, n); });
    };
    calls.get_tensor_async = [](auto b, auto t, auto to, auto at, auto n) {
        of(b).count(BYTES_DOWN, n), of(b).queue_copy(to, n, [=, from = (char *) t->data + at] { memcpy(to, from, n); });
    };
    calls.synchronize = [](auto b) {
        of(b).wait();
        if (!of(b).has_last_graph_failed) return;
        GGML_LOG_ERROR("ggml_metal_synchronize: error: command buffer 0 failed with status 5\n");
        GGML_LOG_ERROR("error: Insufficient Memory\n");
    };
    calls.graph_compute = compute;
    // Like the real ones, it asks that a router's input outlive the kernel that it would fuse.
    calls.graph_optimize = [](auto b, auto graph, auto requests) {
        of(b).count(OPTIMIZED);
        for (int at = 0; at + 9 < graph->n_nodes; at++) {
            if (graph->nodes[at]->op == GGML_OP_SOFT_MAX) requests->add_alloc_dep(requests->user_data, graph->nodes[at]->src[0], graph->nodes[at + 9]);
        }
    };
    ggml_backend_t cpu = ggml_backend_dev_init(host(), nullptr);
    ((ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(host()), "ggml_backend_set_n_threads"))(cpu, 1);
    return new ggml_backend{&guid, calls, device, cpu};
}

std::vector<ggml_backend_dev_t> listed;

ggml_backend_reg_t registry(bool is_like_metal) {
    constexpr ggml_backend_reg_i calls = {
        [](auto r) { return (const char *) r->context; }, [](auto) { return listed.size(); }, [](auto, auto index) { return listed[index]; }, nullptr};
    static ggml_backend_reg both[] = {{GGML_BACKEND_API_VERSION, calls, (void *) "Counting"}, {GGML_BACKEND_API_VERSION, calls, (void *) "MTL"}};
    return &both[is_like_metal];
}

} // namespace

// A new device, which is never freed. `lacks` and `wrong` name operations, with commas between them.
extern "C" ggml_backend_dev_t counting_gpu_new(const char * name, const char * lacks, const char * wrong, bool is_like_metal, int64_t * counters) {
    Gpu & gpu = *new Gpu;
    gpu.name = name, gpu.lacks = lacks, gpu.wrong = wrong, gpu.is_like_metal = is_like_metal, gpu.counters = counters;
    gpu.device.reg = registry(is_like_metal), gpu.device.context = &gpu;
    for (ggml_backend_buffer_type * type : {&gpu.memory, &gpu.pinned}) {
        type->device = &gpu.device;
        type->iface.get_name = [](auto t) { return t == &of(t).memory ? of(t).name.c_str() : "Counting_Host"; };
        type->iface.alloc_buffer = allocate;
        type->iface.get_alignment = [](auto) { return size_t{128}; };
        type->iface.is_host = [](auto t) { return t == &of(t).pinned || of(t).is_like_metal; };
    }
    gpu.memory.iface.get_alloc_size = [](auto t, auto node) { return ggml_nbytes(node) + has_tail(of(t), node) * TAIL_BYTES; };
    ggml_backend_device_i & calls = gpu.device.iface;
    calls.get_name = calls.get_description = [](auto d) { return of(d).name.c_str(); };
    calls.get_memory = [](auto, auto free, auto total) { *free = *total = MEMORY_BYTES; };
    calls.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    calls.get_props = [](auto d, auto props) {
        *props = {}, props->name = props->description = of(d).name.c_str(), props->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        props->memory_free = props->memory_total = MEMORY_BYTES, props->caps.async = props->caps.host_buffer = true;
    };
    calls.init_backend = start;
    calls.get_buffer_type = [](auto d) { return &of(d).memory; };
    calls.get_host_buffer_type = [](auto d) { return &of(d).pinned; };
    calls.supports_op = [](auto d, auto op) {
        // CUDA has no kernel for a lone latent head, whose values are narrower than its keys.
        const bool is_lone = op->op == GGML_OP_FLASH_ATTN_EXT && op->src[0]->ne[2] == 1 && op->src[1]->ne[0] != op->src[2]->ne[0];
        return op->op != GGML_OP_CUSTOM && !is_lone && !is_listed(of(d).lacks, op) && ggml_backend_dev_supports_op(host(), op);
    };
    calls.supports_buft = [](auto d, auto type) { return type == &of(d).memory; };
    return &gpu.device;
}

#ifdef COUNTING_MODULE
// It adds to the 64-bit counters in the file $COUNTS, if that is set, which every process that loads it shares.
extern "C" ggml_backend_reg_t ggml_backend_init() {
    const auto setting = [](const char * name) { return getenv(name) ? getenv(name) : ""; };
    const bool is_like_metal = *setting("COUNTING_LIKE_METAL");
    if (!listed.empty()) return registry(is_like_metal);
    const int file = *setting("COUNTS") ? open(setting("COUNTS"), O_RDWR | O_CREAT, 0600) : -1;
    if (*setting("COUNTS") && (file < 0 || ftruncate(file, 8 * COUNTERS))) return nullptr;
    void * counters = mmap(nullptr, 8 * COUNTERS, PROT_READ | PROT_WRITE, MAP_SHARED | (file < 0 ? MAP_ANON : 0), file, 0);
    if (counters == MAP_FAILED) return nullptr;
    for (int index = 0; index < std::max(1, atoi(setting("COUNTING_DEVICES"))); index++) {
        const std::string name = "Counting" + std::to_string(index);
        listed.push_back(counting_gpu_new(name.c_str(), setting("COUNTING_LACKS"), setting("COUNTING_WRONG"), is_like_metal, (int64_t *) counters));
        of(listed.back()).fails = setting("COUNTING_FAILS");
    }
    atexit([] {
        for (ggml_backend_dev_t device : listed) of(device).count(BUFFERS_AT_EXIT, of(device).buffers);
    });
    return registry(is_like_metal);
}
#endif
