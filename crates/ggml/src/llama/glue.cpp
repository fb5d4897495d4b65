// ggml's RPC back end, with the streams of rpc.rs in place of its sockets. Nothing here opens a port.

// Included and not linked, because the server's loop and the client's table of functions are private to it.
#include "ggml-rpc.cpp"

extern "C" {
void * pyrosome_rpc_open(size_t peer);
void pyrosome_rpc_close(void * stream);
void pyrosome_rpc_write(void * stream, const void * data, size_t size);
void pyrosome_rpc_flush(void * stream);
bool pyrosome_rpc_read(void * stream, void * data, size_t size);
}

struct socket_t::impl {
    void * stream;
};

socket_t::socket_t(std::unique_ptr<impl> own) : pimpl(std::move(own)) {}

socket_t::~socket_t() {
    pyrosome_rpc_close(pimpl->stream);
}

// The port of an endpoint is the rank at its other end.
socket_ptr socket_t::connect(const char *, int port) {
    return socket_ptr(new socket_t(std::make_unique<impl>(impl{pyrosome_rpc_open(port)})));
}

bool socket_t::send_data(const void * data, size_t size) {
    pyrosome_rpc_write(pimpl->stream, data, size);
    return true;
}

bool socket_t::flush() {
    pyrosome_rpc_flush(pimpl->stream);
    return true;
}

bool socket_t::recv_data(void * data, size_t size) {
    return pyrosome_rpc_read(pimpl->stream, data, size);
}

// The links have chosen their transport already, so there is nothing to negotiate and nothing to listen on.
void socket_t::get_caps(uint8_t * caps) { memset(caps, 0, RPC_CONN_CAPS_SIZE); }
void socket_t::update_caps(const uint8_t *) {}
socket_ptr socket_t::create_server(const char *, int) { return nullptr; }
socket_ptr socket_t::accept() { return nullptr; }
bool rpc_transport_init() { return true; }
void rpc_transport_shutdown() {}

// A whole weight would be hashed for a cache that we do not keep, and copied once more on each side. A round trip
// after each piece keeps the links' queues short.
static void set_in_pieces(ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    constexpr size_t piece = 4 << 20;
    static_assert(piece <= HASH_THRESHOLD);
    for (size_t done = 0; done < size; done += piece) {
        const char * start = static_cast<const char *>(data) + done;
        ggml_backend_rpc_buffer_set_tensor(buffer, tensor, start, offset + done, std::min(piece, size - done));
        if (buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
            get_alignment(static_cast<ggml_backend_rpc_buffer_context *>(buffer->context)->dispatcher, 0);
        }
    }
}

extern "C" ggml_backend_dev_t pyrosome_rpc_device(size_t peer) noexcept {
    ggml_backend_rpc_buffer_interface.set_tensor = set_in_pieces;
    ggml_backend_reg_t server = ggml_backend_rpc_add_server(("rank:" + std::to_string(peer)).c_str());
    return server ? ggml_backend_reg_dev_get(server, 0) : nullptr;
}

extern "C" void pyrosome_rpc_serve(ggml_backend_t backend, size_t peer) noexcept {
    rpc_serve_client({backend}, nullptr, socket_t::connect("rank", static_cast<int>(peer)));
}
