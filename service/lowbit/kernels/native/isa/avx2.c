/* The primitives for AVX2 with FMA and F16C: 16 columns are two registers. */
#define ISA lb_isa_avx2
#define ISA_NAME "avx2"
#define LANES 8
#define TILE_ROWS 6
#define TILE_PANELS 1
#define X86(name) _mm256_##name
#define LOAD_HALF_REGISTER _mm_loadu_si128
#define EIGHT_LANES(x, index) x.part[index]

#include "isa/x86.h"

INLINE __m256i to_int16(floats whole) {
    return _mm256_permute4x64_epi64(
        _mm256_packs_epi32(_mm256_cvtps_epi32(whole.part[0]), _mm256_cvtps_epi32(whole.part[1])), 0xd8);
}
INLINE void store_int16(uint8_t *p, floats whole) { _mm256_storeu_si256((__m256i *)p, to_int16(whole)); }
INLINE void store_int8(uint8_t *p, floats whole) {
    const __m256i x = to_int16(whole);
    _mm_storeu_si128((__m128i *)p,
                     _mm_packs_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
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
    return (line){
        {(ints)_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, mantissa), _mm256_unpacklo_epi8(low, high)),
         (ints)_mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, mantissa), _mm256_unpackhi_epi8(low, high))}};
}

INLINE ints broadcast(const uint8_t *p) { return splat_int32(load_int32(p)).part[0]; }

/* One step of a dot product. As assembly, each sum stays in its register: given intrinsics, GCC reorders the
 * additions and spills them. */
#define DOT_STEP(multiply, add, sum, w, x)                                                                   \
    ints product;                                                                                            \
    __asm__ volatile(multiply " %3, %4, %2\n" add " %2, %0, %0\n" multiply " %3, %5, %3\n" add " %3, %1, %1" \
                     : "+x"(sum.part[0]), "+x"(sum.part[1]), "=&x"(product), "+&x"(x)                        \
                     : "x"(w.part[0]), "x"(w.part[1]));                                                      \
    return sum

INLINE line dot2_add(line sum, line w, ints x) { DOT_STEP("vpmaddwd", "vpaddd", sum, w, x); }
INLINE floats dot2_end(line sum) {
    const floats x = to_floats(sum);
    return (floats){{_mm256_permute2f128_ps(x.part[0], x.part[1], 0x20),
                     _mm256_permute2f128_ps(x.part[0], x.part[1], 0x31)}};
}

/* A column has two int16 sums, of 32 products each. Seeded with -8 times their activations they end within
 * 32 * 8 * 127, so any wrapping on the way cancels and a whole block needs no widening. */
INLINE int32_t dot4_seed(floats sums) {
    FOLD_TO_FOUR(add, sums);
    const __m128i seeds = _mm_cvtps_epi32(_mm_mul_ps(_mm_hadd_ps(folded, folded), _mm_set1_ps(-8.0f)));
    return _mm_cvtsi128_si32(_mm_packs_epi32(seeds, seeds));
}
INLINE line dot4_add(line sum, line w, ints x) { DOT_STEP("vpmaddubsw", "vpaddw", sum, w, x); }
INLINE floats dot4_end(line sum) {
    RETURN_PARTS(floats, _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum.part[i], _mm256_set1_epi16(1))));
}

#include "simd/kernels.h"
