/* The primitives that AVX2 and AVX-512 share. X86(name) is an intrinsic at the width of one register, and
 * HAS_VNNI says whether the path has instructions that multiply and add integers in one. */
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

#define NARROW_SUMS (!HAS_VNNI)
#define CODE_OFFSET_REMOVED 0
INLINE line remove_code_offset(line codes) { return codes; }

INLINE floats fmadd(floats a, floats b, floats c) {
    RETURN_PARTS(floats, X86(fmadd_ps)(a.part[i], b.part[i], c.part[i]));
}
INLINE floats lesser(floats a, floats b) { RETURN_PARTS(floats, X86(min_ps)(a.part[i], b.part[i])); }
INLINE floats greater(floats a, floats b) { RETURN_PARTS(floats, X86(max_ps)(a.part[i], b.part[i])); }
INLINE floats swap_neighbours(floats x) { RETURN_PARTS(floats, X86(shuffle_ps)(x.part[i], x.part[i], 0xb1)); }
INLINE line to_integers(floats x) { RETURN_PARTS(line, (ints)X86(cvtps_epi32)(x.part[i])); }

INLINE floats load_halves(const uint16_t *p) {
    RETURN_PARTS(floats, X86(cvtph_ps)(LOAD_HALF_REGISTER((const void *)(p + i * LANES))));
}

INLINE quad fold_sums(floats x) {
    const __m256 eight = _mm256_add_ps(EIGHT_LANES(x, 0), EIGHT_LANES(x, 1));
    return _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
}

INLINE float largest_lane(floats x) {
    const __m256 eight = _mm256_max_ps(EIGHT_LANES(x, 0), EIGHT_LANES(x, 1));
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
}

/* One step of a dot product. As assembly, the steps keep their order and each sum stays in its register:
 * given intrinsics, GCC copies and spills them. The intrinsics serve where the instructions are emulated. */
#if defined(LB_EMULATED)
#define DOT_STEP(fused, multiply, add, multiply_intrinsic, add_intrinsic)                              \
    EACH_PART sum->part[i] =                                                                           \
        (ints)(HAS_VNNI ? X86(fused##_epi32)((INTEGERS)sum->part[i], (INTEGERS)w.part[i], (INTEGERS)x) \
                        : X86(add_intrinsic)((INTEGERS)sum->part[i],                                   \
                                             X86(multiply_intrinsic)((INTEGERS)w.part[i], (INTEGERS)x)))
#elif HAS_VNNI
#define DOT_STEP(fused, ...)                                         \
    EACH_PART __asm__ volatile(VNNI_PREFIX "vp" #fused " %2, %1, %0" \
                               : "+v"(sum->part[i])                  \
                               : "v"(w.part[i]), "v"(x))
#elif LANES == 16
#define DOT_STEP(fused, multiply, add, ...)                     \
    ints product;                                               \
    __asm__ volatile(multiply " %3, %2, %1\n" add " %1, %0, %0" \
                     : "+v"(sum->part[0]), "=&v"(product)       \
                     : "v"(w.part[0]), "v"(x))
#else
/* There is one spare register, so the second product takes the place of x. */
#define DOT_STEP(fused, multiply, add, ...)                                                                  \
    ints product;                                                                                            \
    __asm__ volatile(multiply " %3, %4, %2\n" multiply " %3, %5, %3\n" add " %2, %0, %0\n" add " %3, %1, %1" \
                     : "+x"(sum->part[0]), "+x"(sum->part[1]), "=&x"(product), "+&x"(x)                      \
                     : "x"(w.part[0]), "x"(w.part[1]))
#endif

INLINE ints broadcast(const uint8_t *p) {
#ifndef LB_EMULATED
    ints x; /* as assembly, or GCC loads several rows early and spills */
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*(const int32_t *)p));
    return x;
#else
    return splat_int32(load_int32(p)).part[0];
#endif
}

INLINE void dot2_add(line *sum, line w, ints x) {
    DOT_STEP(dpwssd, "vpmaddwd", "vpaddd", madd_epi16, add_epi32);
}
INLINE line dot4_begin(const uint8_t *seed) {
    line sum;
    EACH_PART sum.part[i] = broadcast(seed);
#ifndef LB_EMULATED
    EACH_PART __asm__ volatile("" : "+v"(sum.part[i])); /* or GCC copies each sum to another register */
#endif
    return sum;
}
INLINE void dot4_add(line *sum, line w, ints x) {
    DOT_STEP(dpbusd, "vpmaddubsw", "vpaddw", maddubs_epi16, add_epi16);
}
INLINE floats dot4_end(line sum) {
    if (NARROW_SUMS) EACH_PART sum.part[i] = (ints)X86(madd_epi16)((INTEGERS)sum.part[i], X86(set1_epi16)(1));
    return to_floats(sum);
}
