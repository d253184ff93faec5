/* The primitives for AVX2 with FMA and F16C: 16 columns are two registers. */
#include <immintrin.h>

#include "primitives.h"

#define ISA lb_isa_avx2
#define ISA_NAME "avx2"
#define TILE_ROWS 6
#define TILE_PANELS 1

typedef struct {
    __m256 lo, hi;
} floats;
typedef struct {
    __m256i lo, hi;
} line;
typedef line dot2, dot4;

#define BOTH(operation, a, b) {operation(a.lo, b.lo), operation(a.hi, b.hi)}

INLINE floats splat(float x) { return (floats){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE floats load(const float *p) { return (floats){_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
INLINE void store(float *p, floats x) { _mm256_storeu_ps(p, x.lo), _mm256_storeu_ps(p + 8, x.hi); }
INLINE floats load_halves(const uint16_t *p) {
    const __m128i *halves = (const __m128i *)p;
    return (floats){_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
INLINE floats add(floats a, floats b) { return (floats)BOTH(_mm256_add_ps, a, b); }
INLINE floats sub(floats a, floats b) { return (floats)BOTH(_mm256_sub_ps, a, b); }
INLINE floats mul(floats a, floats b) { return (floats)BOTH(_mm256_mul_ps, a, b); }
INLINE floats divide(floats a, floats b) { return (floats)BOTH(_mm256_div_ps, a, b); }
INLINE floats lesser(floats a, floats b) { return (floats)BOTH(_mm256_min_ps, a, b); }
INLINE floats greater(floats a, floats b) { return (floats)BOTH(_mm256_max_ps, a, b); }
INLINE floats absolute(floats x) { return (floats)BOTH(_mm256_andnot_ps, splat(-0.0f), x); }
INLINE floats fmadd(floats a, floats b, floats c) {
    return (floats){_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
INLINE floats nearest(floats x) {
    enum { MODE = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC };
    return (floats){_mm256_round_ps(x.lo, MODE), _mm256_round_ps(x.hi, MODE)};
}

INLINE line to_integers(floats x) { return (line){_mm256_cvtps_epi32(x.lo), _mm256_cvtps_epi32(x.hi)}; }
INLINE floats to_floats(line x) { return (floats){_mm256_cvtepi32_ps(x.lo), _mm256_cvtepi32_ps(x.hi)}; }
INLINE line splat_int32(int32_t x) { return (line){_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }

INLINE floats times_power_of_two(floats x, floats exponent) {
    const line bits = to_integers(fmadd(exponent, splat(0x1p23f), splat(127 * 0x1p23f)));
    return mul(x, (floats){_mm256_castsi256_ps(bits.lo), _mm256_castsi256_ps(bits.hi)});
}

INLINE __m128 quarter_totals(floats x) {
    const __m256 half = _mm256_add_ps(x.lo, x.hi);
    return _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
}

INLINE float lane_total(floats x) {
    __m128 total = quarter_totals(x);
    total = _mm_add_ps(total, _mm_movehl_ps(total, total));
    return _mm_cvtss_f32(_mm_add_ss(total, _mm_movehdup_ps(total)));
}

INLINE float largest_lane(floats x) {
    const __m256 half = _mm256_max_ps(x.lo, x.hi);
    __m128 largest = _mm_max_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
    largest = _mm_max_ps(largest, _mm_movehl_ps(largest, largest));
    return _mm_cvtss_f32(_mm_max_ss(largest, _mm_movehdup_ps(largest)));
}

INLINE __m256i to_int16(floats whole) {
    const line x = to_integers(whole);
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(x.lo, x.hi), 0xd8);
}
INLINE void store_int16(uint8_t *p, floats whole) { _mm256_storeu_si256((__m256i *)p, to_int16(whole)); }
INLINE void store_int8(uint8_t *p, floats whole) {
    const __m256i x = to_int16(whole);
    _mm_storeu_si128((__m128i *)p,
                     _mm_packs_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}

INLINE line load_line(const uint8_t *p) {
    return (line){_mm256_loadu_si256((const __m256i *)p), _mm256_loadu_si256((const __m256i *)p + 1)};
}
INLINE void store_line(uint8_t *p, line x) {
    _mm256_storeu_si256((__m256i *)p, x.lo), _mm256_storeu_si256((__m256i *)p + 1, x.hi);
}
INLINE line shift_down(line x, int bits) {
    return (line){_mm256_srli_epi32(x.lo, bits), _mm256_srli_epi32(x.hi, bits)};
}
INLINE line low_nibbles(line x) { return (line)BOTH(_mm256_and_si256, x, splat_int32(0x0f0f0f0f)); }
INLINE line high_nibbles(line x) { return low_nibbles(shift_down(x, 4)); }
INLINE floats nibbles_as_floats(line x, int shift) {
    return to_floats((line)BOTH(_mm256_and_si256, shift_down(x, shift), splat_int32(15)));
}

/* The signed mantissa times 2^9, by 2^(exponent - 1), through a rounding multiply that drops 15 bits. The
 * columns come out as 0-3, 8-11 and 4-7, 12-15, which dot2_end undoes. */
INLINE line int16_from_e4m3(const uint8_t *p) {
#define TABLE(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
    const __m256i power_low = TABLE(0, 1, 2, 4, 8, 16, 32, 64, -128, 0, 0, 0, 0, 0, 0, 0);
    const __m256i power_high = TABLE(0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 64);
    const __m256i mantissas = TABLE(16, 18, 20, 22, 24, 26, 28, 30, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m256i bytes = _mm256_loadu_si256((const __m256i *)p), nibble = _mm256_set1_epi8(15);
    const __m256i exponent = _mm256_and_si256(_mm256_srli_epi16(bytes, 3), nibble);
    const __m256i low = _mm256_shuffle_epi8(power_low, exponent),
                  high = _mm256_shuffle_epi8(power_high, exponent);
    const __m256i mantissa =
        _mm256_sign_epi8(_mm256_shuffle_epi8(mantissas, _mm256_and_si256(bytes, nibble)), bytes);
    const __m256i zero = _mm256_setzero_si256();
    return (line){_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, mantissa), _mm256_unpacklo_epi8(low, high)),
                  _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, mantissa), _mm256_unpackhi_epi8(low, high))};
}

typedef int32_t operand;
INLINE operand load_operand(const uint8_t *p) { return load_int32(p); }

/* One step of a dot product. As assembly, each sum stays in its register: given intrinsics, GCC reorders the
 * additions and spills them. */
#define DOT_STEP(multiply, add, sum, w, x)                                                                   \
    __m256i product, activations = _mm256_set1_epi32(x);                                                     \
    __asm__ volatile(multiply " %3, %4, %2\n" add " %2, %0, %0\n" multiply " %3, %5, %3\n" add " %3, %1, %1" \
                     : "+x"(sum.lo), "+x"(sum.hi), "=&x"(product), "+&x"(activations)                        \
                     : "x"(w.lo), "x"(w.hi));                                                                \
    return sum

INLINE dot2 dot2_begin(void) { return splat_int32(0); }
INLINE dot2 dot2_add(dot2 sum, line w, operand x) { DOT_STEP("vpmaddwd", "vpaddd", sum, w, x); }
INLINE floats dot2_end(dot2 sum) {
    return to_floats((line){_mm256_permute2x128_si256(sum.lo, sum.hi, 0x20),
                            _mm256_permute2x128_si256(sum.lo, sum.hi, 0x31)});
}

/* A column has two int16 sums, of 32 products each. Seeded with -8 times their activations they end within
 * 32 * 8 * 127, so any wrapping on the way cancels and a whole block needs no widening. */
INLINE int32_t dot4_seed(floats sums) {
    __m128 totals = quarter_totals(sums);
    const __m128i seeds = _mm_cvtps_epi32(_mm_mul_ps(_mm_hadd_ps(totals, totals), _mm_set1_ps(-8.0f)));
    return _mm_cvtsi128_si32(_mm_packs_epi32(seeds, seeds));
}
INLINE dot4 dot4_begin(int32_t seed) { return splat_int32(seed); }
INLINE dot4 dot4_add(dot4 sum, line w, operand x) { DOT_STEP("vpmaddubsw", "vpaddw", sum, w, x); }
INLINE floats dot4_end(dot4 sum) {
    return to_floats((line)BOTH(_mm256_madd_epi16, sum, splat_int32(0x00010001)));
}

#include "template.h"
