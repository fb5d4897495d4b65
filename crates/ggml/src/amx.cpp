// ggml's AMX kernels, which take the place of its own build of them.
//
// GCC 12's _tile_loadconfig claims to read 8 of its 64 bytes. The optimizer then drops the stores to the others, and
// the first product of several rows ends in SIGILL. Its _tile_loadd claims to read nothing at all.

#ifdef __AMX_INT8__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#undef _tile_loadd
#define _tile_loadd(tile, base, stride) \
    do { \
        __asm__ volatile("" : : : "memory"); \
        _tile_loadd_internal(tile, base, stride); \
    } while (0)
#include "amx/mmq.cpp"
#endif
