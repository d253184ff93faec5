/* The primitives that AVX2 and AVX-512 share. X86(name) is an intrinsic at the width of one register. */
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

INLINE floats fmadd(floats a, floats b, floats c) {
    RETURN_PARTS(floats, X86(fmadd_ps)(a.part[i], b.part[i], c.part[i]));
}
INLINE floats lesser(floats a, floats b) { RETURN_PARTS(floats, X86(min_ps)(a.part[i], b.part[i])); }
INLINE floats greater(floats a, floats b) { RETURN_PARTS(floats, X86(max_ps)(a.part[i], b.part[i])); }

INLINE floats load_halves(const uint16_t *p) {
    RETURN_PARTS(floats, X86(cvtph_ps)(LOAD_HALF_REGISTER((const void *)(p + i * LANES))));
}

/* The 16 lanes folded to four, and then to one. */
#define FOLD_TO_FOUR(operation, x)                                                      \
    const __m256 eight = _mm256_##operation##_ps(EIGHT_LANES(x, 0), EIGHT_LANES(x, 1)); \
    __m128 folded = _mm_##operation##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1))
#define RETURN_FOLDED(operation, x)                                       \
    FOLD_TO_FOUR(operation, x);                                           \
    folded = _mm_##operation##_ps(folded, _mm_movehl_ps(folded, folded)); \
    return _mm_cvtss_f32(_mm_##operation##_ss(folded, _mm_movehdup_ps(folded)))

INLINE float lane_total(floats x) { RETURN_FOLDED(add, x); }
INLINE float largest_lane(floats x) { RETURN_FOLDED(max, x); }
