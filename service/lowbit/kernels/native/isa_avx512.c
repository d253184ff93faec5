/* The primitives for AVX-512 with VNNI: 16 columns are one register. */
#include <immintrin.h>

#include "primitives.h"

#define ISA lb_isa_avx512
#define ISA_NAME "avx512"
#define TILE_ROWS 6
#define TILE_PANELS 4

typedef __m512 floats;
typedef __m512i line, operand, dot2, dot4;

INLINE floats splat(float x) { return _mm512_set1_ps(x); }
INLINE floats load(const float *p) { return _mm512_loadu_ps(p); }
INLINE floats load_halves(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}
INLINE void store(float *p, floats x) { _mm512_storeu_ps(p, x); }
INLINE floats add(floats a, floats b) { return _mm512_add_ps(a, b); }
INLINE floats sub(floats a, floats b) { return _mm512_sub_ps(a, b); }
INLINE floats mul(floats a, floats b) { return _mm512_mul_ps(a, b); }
INLINE floats divide(floats a, floats b) { return _mm512_div_ps(a, b); }
INLINE floats fmadd(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats lesser(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats greater(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats absolute(floats x) { return _mm512_abs_ps(x); }
INLINE floats nearest(floats x) {
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
INLINE floats times_power_of_two(floats x, floats exponent) {
    return mul(
        x, _mm512_castsi512_ps(_mm512_cvtps_epi32(fmadd(exponent, splat(0x1p23f), splat(127 * 0x1p23f)))));
}
INLINE float largest_lane(floats x) { return _mm512_reduce_max_ps(x); }
INLINE float lane_total(floats x) { return _mm512_reduce_add_ps(x); }

INLINE void store_int16(uint8_t *p, floats whole) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(whole)));
}
INLINE void store_int8(uint8_t *p, floats whole) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(whole)));
}

INLINE line load_line(const uint8_t *p) { return _mm512_loadu_si512(p); }
INLINE void store_line(uint8_t *p, line x) { _mm512_storeu_si512(p, x); }
INLINE line low_nibbles(line x) { return _mm512_and_si512(x, _mm512_set1_epi8(15)); }
INLINE line high_nibbles(line x) { return low_nibbles(_mm512_srli_epi32(x, 4)); }
INLINE floats nibbles_as_floats(line x, int shift) {
    return _mm512_cvtepi32_ps(
        _mm512_and_si512(_mm512_srlv_epi32(x, _mm512_set1_epi32(shift)), _mm512_set1_epi32(15)));
}

/* The mantissa times 2^9, by the signed 2^(exponent - 1), through a rounding multiply that drops 15 bits. */
INLINE line int16_from_e4m3(const uint8_t *p) {
#define POWERS(s) \
    0, s 1, s 2, s 4, s 8, s 16, s 32, s 64, s 128, s 256, s 512, s 1024, s 2048, s 4096, s 8192, s 16384
#define MANTISSAS 8 << 9, 9 << 9, 10 << 9, 11 << 9, 12 << 9, 13 << 9, 14 << 9, 15 << 9
    static const int16_t powers[] = {POWERS(+), POWERS(-)};
    static const int16_t mantissas[] = {MANTISSAS, MANTISSAS, MANTISSAS, MANTISSAS};
    const line words = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
    return _mm512_mulhrs_epi16(
        _mm512_permutexvar_epi16(words, _mm512_loadu_si512(mantissas)),
        _mm512_permutexvar_epi16(_mm512_srli_epi16(words, 3), _mm512_loadu_si512(powers)));
}

/* As assembly, the steps of a dot product keep their order and each sum stays in its register: given
 * intrinsics, GCC copies and spills them. The intrinsics serve where the instructions are emulated. */
#ifdef __AVX512VNNI__
INLINE operand load_operand(const uint8_t *p) {
    operand x;
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*(const int32_t *)p));
    return x;
}
#define DOT_STEP(name, sum, w, x)                                            \
    __asm__ volatile("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x)); \
    return sum
#else
INLINE operand load_operand(const uint8_t *p) { return _mm512_set1_epi32(load_int32(p)); }
#define DOT_STEP(name, sum, w, x) return _mm512_##name##_epi32(sum, w, x)
#endif

INLINE dot2 dot2_begin(void) { return _mm512_setzero_si512(); }
INLINE dot2 dot2_add(dot2 sum, line w, operand x) { DOT_STEP(dpwssd, sum, w, x); }
INLINE floats dot2_end(dot2 sum) { return _mm512_cvtepi32_ps(sum); }

INLINE int32_t dot4_seed(floats sums) { return _mm_cvtss_si32(_mm_set_ss(-8.0f * lane_total(sums))); }
INLINE dot4 dot4_begin(int32_t seed) { return _mm512_set1_epi32(seed); }
INLINE dot4 dot4_add(dot4 sum, line w, operand x) { DOT_STEP(dpbusd, sum, w, x); }
INLINE floats dot4_end(dot4 sum) { return _mm512_cvtepi32_ps(sum); }

#include "template.h"
