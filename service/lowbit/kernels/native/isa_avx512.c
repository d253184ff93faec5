/* The primitives for AVX-512 with VNNI: 16 columns are one register. */
#include <immintrin.h>

#include "primitives.h"

#define ISA lb_isa_avx512
#define ISA_NAME "avx512"
#define TILE_ROWS 10 /* limited by the general registers that point at the rows */

typedef __m512 floats;
typedef __m512i line, dot2, dot4;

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

/* The signed mantissa times -2^8, by -2^exponent, through a rounding multiply that drops 15 bits. */
INLINE line int16_from_e4m3(const uint8_t *p) {
    const line words = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
    const line negative = _mm512_srai_epi16(words, 15);
    const line size = _mm512_or_si512(_mm512_and_si512(_mm512_slli_epi16(words, 8), _mm512_set1_epi16(0x700)),
                                      _mm512_set1_epi16(0x800));
    const line exponent = _mm512_and_si512(_mm512_srli_epi16(words, 3), _mm512_set1_epi16(15));
    return _mm512_mulhrs_epi16(_mm512_sub_epi16(negative, _mm512_xor_si512(size, negative)),
                               _mm512_sllv_epi16(_mm512_set1_epi16(-1), exponent));
}

INLINE dot2 dot2_begin(void) { return _mm512_setzero_si512(); }
INLINE dot2 dot2_add(dot2 sum, line w, int32_t x) {
    return _mm512_dpwssd_epi32(sum, w, _mm512_set1_epi32(x));
}
INLINE floats dot2_end(dot2 sum) { return _mm512_cvtepi32_ps(sum); }

INLINE int32_t dot4_seed(floats sums) { return _mm_cvtss_si32(_mm_set_ss(-8.0f * lane_total(sums))); }
INLINE dot4 dot4_begin(int32_t seed) { return _mm512_set1_epi32(seed); }
INLINE dot4 dot4_add(dot4 sum, line w, int32_t x) {
    return _mm512_dpbusd_epi32(sum, w, _mm512_set1_epi32(x));
}
INLINE floats dot4_end(dot4 sum) { return _mm512_cvtepi32_ps(sum); }

#include "template.h"
