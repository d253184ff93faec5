/* Included before an x86 path's source, so that it runs on any CPU with AVX2, through SIMDe. */
#pragma GCC system_header

#define LB_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

/* The real masked moves never touch the other lanes' memory, but SIMDe's may. */
#undef _mm512_mask_loadu_ps
static __m512 _mm512_mask_loadu_ps_exactly(__m512 x, __mmask16 mask, const float *p) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) x[i] = p[i];
    return x;
}
#define _mm512_mask_loadu_ps _mm512_mask_loadu_ps_exactly

#undef _mm512_mask_storeu_ps
static void _mm512_mask_storeu_ps_exactly(float *p, __mmask16 mask, __m512 x) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) p[i] = x[i];
}
#define _mm512_mask_storeu_ps _mm512_mask_storeu_ps_exactly

/* The real addition wraps, as the narrow sums may. SIMDe's is on signed values, which UBSan would stop. */
#undef _mm512_add_epi16
typedef uint16_t unsigned_words __attribute__((vector_size(64)));
#define _mm512_add_epi16(a, b) ((__m512i)((unsigned_words)(a) + (unsigned_words)(b)))
