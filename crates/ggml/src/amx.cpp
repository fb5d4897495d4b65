// ggml's AMX kernels, which take the place of its own build of them.
//
// GCC 12's _tile_loadconfig claims to read 8 of its 64 bytes. The optimizer then drops the stores to the others, and
// the first product of several rows ends in SIGILL.

#ifdef __AMX_INT8__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#include "amx/mmq.cpp"
#endif
