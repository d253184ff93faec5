/* The primitives for AVX-512 F, BW, DQ and VL: 16 columns are one register. */
#pragma once

#define LANES 16
#define TILE_ROWS 6
#define TILE_PANELS 4
#define X86(name) _mm512_##name
#define INTEGERS __m512i
#define LOAD_HALF_REGISTER _mm256_loadu_si256
#define EIGHT_LANES(x, index) _mm512_extractf32x8_ps(x.part[0], index)
#define VNNI_PREFIX ""
#define HAS_MASKED_MOVES

#include "isa/x86.h"

INLINE floats load_some(const float *p, size_t count, float fill) {
    if (count >= LB_PANEL) return load(p);
    RETURN_PARTS(floats, _mm512_mask_loadu_ps(_mm512_set1_ps(fill), (__mmask16)((1u << count) - 1), p));
}
INLINE void store_some(float *p, size_t count, floats x) {
    count >= LB_PANEL ? store(p, x) : _mm512_mask_storeu_ps(p, (__mmask16)((1u << count) - 1), x.part[0]);
}

INLINE void store_int16(uint8_t *p, line x) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtsepi32_epi16((__m512i)x.part[0]));
}
INLINE void store_int8(uint8_t *p, line x) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8((__m512i)x.part[0]));
}

/* The mantissa times 2^9, by the signed 2^(exponent - 1), through a rounding multiply that drops 15 bits. */
INLINE line int16_from_e4m3(const uint8_t *p) {
#define POWERS(s) \
    0, s 1, s 2, s 4, s 8, s 16, s 32, s 64, s 128, s 256, s 512, s 1024, s 2048, s 4096, s 8192, s 16384
#define MANTISSAS 8 << 9, 9 << 9, 10 << 9, 11 << 9, 12 << 9, 13 << 9, 14 << 9, 15 << 9
    static const int16_t powers[] = {POWERS(+), POWERS(-)};
    static const int16_t mantissas[] = {MANTISSAS, MANTISSAS, MANTISSAS, MANTISSAS};
    const __m512i words = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
    RETURN_PARTS(line,
                 (ints)_mm512_mulhrs_epi16(
                     _mm512_permutexvar_epi16(words, _mm512_loadu_si512(mantissas)),
                     _mm512_permutexvar_epi16(_mm512_srli_epi16(words, 3), _mm512_loadu_si512(powers))));
}

#include "simd/kernels.h"
