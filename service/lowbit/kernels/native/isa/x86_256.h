/* The primitives for 256-bit registers, with AVX2, FMA and F16C: 16 columns are two registers. */
#pragma once

#define LANES 8
#define TILE_ROWS 6
#define TILE_PANELS 1
#define X86(name) _mm256_##name
#define INTEGERS __m256i
#define LOAD_HALF_REGISTER _mm_loadu_si128
#define EIGHT_LANES(x, index) x.part[index]
#define VNNI_PREFIX "%{vex%} " /* or the assembler writes the AVX-512 form */

#include "isa/x86.h"

/* Columns 0-3, 8-11, 4-7 and 12-15. */
INLINE __m256i to_int16(line x) { return _mm256_packs_epi32((__m256i)x.part[0], (__m256i)x.part[1]); }
INLINE void store_int16(uint8_t *p, line x) {
    _mm256_storeu_si256((__m256i *)p, _mm256_permute4x64_epi64(to_int16(x), 0xd8));
}
INLINE void store_int8(uint8_t *p, line x) {
    const __m256i words = to_int16(x);
    const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((__m128i *)p, _mm_shuffle_epi32(bytes, 0xd8));
}

/* The signed mantissa times 2^9, by 2^(exponent - 1), through a rounding multiply that drops 15 bits. */
INLINE line int16_from_e4m3(const uint8_t *p) {
#define TABLE(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
    const __m256i power_low = TABLE(0, 1, 2, 4, 8, 16, 32, 64, -128, 0, 0, 0, 0, 0, 0, 0);
    const __m256i power_high = TABLE(0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 64);
    const __m256i mantissas = TABLE(16, 18, 20, 22, 24, 26, 28, 30, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m256i bytes = _mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i *)p), 0xd8),
                  nibble = _mm256_set1_epi8(15);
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

#include "simd/kernels.h"
