/* The primitives for AVX-512 with VNNI: 16 columns are one register. */
#define ISA lb_isa_avx512
#define ISA_NAME "avx512"
#define LANES 16
#define TILE_ROWS 6
#define TILE_PANELS 4
#define X86(name) _mm512_##name
#define LOAD_HALF_REGISTER _mm256_loadu_si256
#define EIGHT_LANES(x, index) _mm512_extractf32x8_ps(x.part[0], index)

#include "isa/x86.h"

INLINE void store_int16(uint8_t *p, floats whole) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(whole.part[0])));
}
INLINE void store_int8(uint8_t *p, floats whole) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(whole.part[0])));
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

/* As assembly, the steps of a dot product keep their order and each sum stays in its register: given
 * intrinsics, GCC copies and spills them. The intrinsics serve where the instructions are emulated. */
#ifdef __AVX512VNNI__
INLINE ints broadcast(const uint8_t *p) {
    ints x;
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*(const int32_t *)p));
    return x;
}
#define DOT_STEP(name, sum, w, x)                                                            \
    __asm__ volatile("vp" #name " %2, %1, %0" : "+v"(sum.part[0]) : "v"(w.part[0]), "v"(x)); \
    return sum
#else
INLINE ints broadcast(const uint8_t *p) { return splat_int32(load_int32(p)).part[0]; }
#define DOT_STEP(name, sum, w, x) \
    RETURN_PARTS(line, (ints)_mm512_##name##_epi32((__m512i)sum.part[i], (__m512i)w.part[i], (__m512i)x))
#endif

INLINE line dot2_add(line sum, line w, ints x) { DOT_STEP(dpwssd, sum, w, x); }
INLINE floats dot2_end(line sum) { return to_floats(sum); }

INLINE int32_t dot4_seed(floats sums) { return _mm_cvtss_si32(_mm_set_ss(-8.0f * lane_total(sums))); }
INLINE line dot4_add(line sum, line w, ints x) { DOT_STEP(dpbusd, sum, w, x); }
INLINE floats dot4_end(line sum) { return to_floats(sum); }

#include "simd/kernels.h"
