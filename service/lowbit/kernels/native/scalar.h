/* Small functions on single numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LB_EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

static inline size_t lb_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t lb_ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t lb_round_up(size_t a, size_t step) { return lb_ceil_div(a, step) * step; }

static inline float lb_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t lb_bits_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* For exponents from -126 to 127. */
static inline float lb_power_of_two(int exponent) {
    return lb_float_from_bits((uint32_t)(exponent + 127) << 23);
}

/* Branch-free, so that loops over it vectorise. */
static inline float lb_float_from_half(uint16_t half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    uint32_t normal = magnitude + (magnitude >= 0x7c00u << 13 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = lb_bits_from_float((float)(half & 0x3ff) * 0x1p-24f);
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x400u << 13);
    return lb_float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (uint32_t)(half & 0x8000) << 16);
}
