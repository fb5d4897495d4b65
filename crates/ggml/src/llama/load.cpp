// Loads a model through libllama's own classes, because its C interface gives no chance to change the list of tensors.

#include "llama-model-loader.h"
#include "llama-model.h"

// Null after the last.
extern "C" const char * pyrosome_llama_architecture(size_t index) noexcept {
    const std::vector<llm_arch> all = llm_arch_all();
    return index < all.size() ? llm_arch_name(all[index]) : nullptr;
}

// Lists the last `rows` rows of one matrix under the name `second`, and the others under `first`.
static void divide(llama_model_loader & loader, const std::string & name, const std::string & first, const std::string & second, int64_t rows) {
    auto part = loader.weights_map.at(name);
    const ggml_tensor * whole = part.tensor;
    if (!ggml_is_matrix(whole) || rows <= 0 || rows >= whole->ne[1]) {
        throw std::runtime_error("tensor " + name + " has the wrong shape");
    }
    ggml_context * context = ggml_init({2 * ggml_tensor_overhead(), nullptr, true});
    loader.contexts.emplace_back(context);
    loader.weights_map.erase(name);
    for (const auto & [own_name, own_rows] : {std::pair{first, whole->ne[1] - rows}, std::pair{second, rows}}) {
        part.tensor = ggml_set_name(ggml_new_tensor_2d(context, whole->type, whole->ne[0], own_rows), own_name.c_str());
        loader.weights_map.emplace(own_name, part);
        part.offs += ggml_nbytes(part.tensor);
    }
    loader.n_tensors += 1;
}

// Newer converters of llama.cpp stack two pairs of Qwen3.5's matrices, which this libllama only knows apart.
static void unstack(llama_model_loader & loader, uint32_t layers) {
    for (uint32_t layer = 0; layer < layers; layer++) {
        const auto name = [&](const char * stem) { return "blk." + std::to_string(layer) + "." + stem + ".weight"; };
        const auto find = [&](const char * stem) { return loader.get_tensor_meta(name(stem).c_str()); };
        if (find("attn_qkv_gate") && find("ssm_out")) {
            divide(loader, name("attn_qkv_gate"), name("attn_qkv"), name("attn_gate"), find("ssm_out")->ne[0]);
        }
        if (const ggml_tensor * both = find("ssm_beta_alpha")) {
            divide(loader, name("ssm_beta_alpha"), name("ssm_beta"), name("ssm_alpha"), both->ne[1] / 2);
        }
    }
}

// `options.devices` must be set. On a failure it logs the cause and gives null.
extern "C" llama_model * pyrosome_llama_load(const char * path, const llama_model_params * options) noexcept {
    try {
        std::vector<std::string> parts;
        llama_model_loader loader(nullptr, nullptr, nullptr, path, parts, nullptr, options->load_mode, false, false, false,
                                  nullptr, options->tensor_buft_overrides);
        loader.lazy.mode = options->lazy_mode;
        std::unique_ptr<llama_model> model(llama_model_create(loader, *options));
        for (ggml_backend_dev_t * device = options->devices; *device; device++) {
            model->devices.push_back({false, *device});
        }
        model->hparams.vocab_only = model->hparams.no_alloc = false;
        model->load_hparams(loader);
        model->load_vocab(loader);
        model->load_stats(loader);
        unstack(loader, model->hparams.n_layer_all);
        return model->load_tensors(loader) ? model.release() : nullptr;
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        return nullptr;
    }
}
