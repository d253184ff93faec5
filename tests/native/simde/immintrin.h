/* Stands in for the compiler's header, so that isa_avx512.c runs on SIMDe's portable intrinsics. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

/* What SIMDe lacks. */
#define _MM_FROUND_NO_EXC 8

static inline float _mm512_reduce_add_ps(__m512 x) {
    float lanes[16];
    _mm512_storeu_ps(lanes, x);
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}
