// A loadable back end for modules.rs, which notes in the file NOTES what is asked of it, after its NAME.
//
// With FEATURE it is a CPU variant that claims that instruction set, and lets the built-in one compute. Without, it is
// a GPU back end that finds no GPU. Like every module, it calls functions that only the program has.

#include <stdio.h>
#include <string.h>

typedef struct back_end {
    int api_version;
    const char * (*get_name)(struct back_end *);
    size_t (*get_device_count)(struct back_end *);
    void * (*get_device)(struct back_end *, size_t);
    void * (*get_proc_address)(struct back_end *, const char *);
    void * context;
} back_end;

back_end * ggml_backend_reg_by_name(const char * name);
size_t ggml_tensor_overhead(void);

static back_end * built_in, own;

static void note(const char * event) {
    FILE * file = fopen(NOTES, "a");
    fprintf(file, "%s %s\n", NAME, event);
    fclose(file);
}

__attribute__((constructor)) static void opened(void) { note("opened"); }

// The built-in CPU back end has this function too, and must not take its place.
int ggml_cpu_has_avx2(void) { return -1; }

#ifdef SCORE
int ggml_backend_score(void) { return SCORE; }
#endif

#ifdef PACKAGE
const char pyrosome_ggml_package[] = PACKAGE;
#endif

#ifdef FEATURE
static const char ** features(back_end * self) {
    static const char * pairs[] = {FEATURE, "1", NULL, NULL};
    return pairs;
}

static void * get_proc_address(back_end * self, const char * name) {
    note(name);
    return strcmp(name, "ggml_backend_get_features") ? built_in->get_proc_address(built_in, name) : features;
}

// Only ggml's registry asks, when it takes a back end in.
static size_t get_device_count(back_end * self) { return note("registered"), 1; }
static void * get_device(back_end * self, size_t index) { return built_in->get_device(built_in, index); }
static const char * get_name(back_end * self) { return "CPU"; }
#else
static void * get_proc_address(back_end * self, const char * name) { return NULL; }
static size_t get_device_count(back_end * self) { return 0; }
static void * get_device(back_end * self, size_t index) { return NULL; }
static const char * get_name(back_end * self) { return NAME; }
#endif

back_end * ggml_backend_init(void) {
    if (ggml_cpu_has_avx2() != -1 || !ggml_tensor_overhead()) return NULL;
    note("started");
    built_in = ggml_backend_reg_by_name("CPU");
    own = (back_end){built_in->api_version, get_name, get_device_count, get_device, get_proc_address, NULL};
#ifdef API_VERSION
    own.api_version = API_VERSION;
#endif
    return &own;
}
