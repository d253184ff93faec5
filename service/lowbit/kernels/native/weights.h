/* The layout of a compressed matrix, the same on every CPU. layout.py writes it; docs/bundle.md has it.
 *
 * A matrix of `columns` outputs by `depth` inputs is cut into panels of 16 columns. A panel is a run of
 * 64-byte lines along the depth:
 *   fp16  a header line, then [depth][16] halves
 *   fp8   a header line, then [depth / 2][16][2] bytes
 *   int4  for each group, [group_size / 8][16][4] bytes, whose low nibbles hold the first four of eight
 *         codes and whose high nibbles hold the rest; then 16 scales and 16 biases as halves */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { LB_PANEL = 16, LB_LINE_BYTES = 64 };

typedef enum { LB_FP16, LB_E4M3FNUZ, LB_E4M3FN, LB_E5M2FNUZ, LB_E5M2, LB_INT4 } lb_format;
extern const char *const lb_format_names[];

typedef struct {
    int8_t log2_scale[LB_PANEL]; /* a weight is its stored value times 2^-log2_scale */
    uint8_t float_only;          /* the panel holds a NaN, or values too small for the integer path */
} lb_panel_header;

typedef struct {
    lb_format format;
    size_t columns, depth, group_size, panel_bytes;
    const uint8_t *data;
} lb_weights;

bool lb_weights_init(lb_weights *, lb_format, int64_t columns, int64_t depth, int64_t group_size);
/* The scalar reference: one column's `depth` values. */
void lb_decode_column(const lb_weights *, size_t column, float *out);

static inline size_t lb_panel_count(const lb_weights *w) { return (w->columns + LB_PANEL - 1) / LB_PANEL; }
static inline const uint8_t *lb_panel(const lb_weights *w, size_t index) {
    return w->data + index * w->panel_bytes;
}
static inline size_t lb_group_bytes(size_t group_size) { return group_size * LB_PANEL / 2 + LB_LINE_BYTES; }

/* Depths are padded to a multiple of this. */
static inline size_t lb_depth_step(const lb_weights *w) {
    return w->format == LB_INT4 ? w->group_size : w->format == LB_FP16 ? 2 : 4;
}

/* Where, in a panel, the weights from depth `k` start. */
static inline size_t lb_depth_offset(const lb_weights *w, size_t k) {
    size_t steps = (k + lb_depth_step(w) - 1) / lb_depth_step(w);
    return w->format == LB_INT4 ? steps * lb_group_bytes(w->group_size) : (steps + 1) * LB_LINE_BYTES;
}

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

/* Every fp8 value, divided by lb_half_unit, is a half. */
static inline uint16_t lb_half_from_fp8(lb_format format, uint16_t byte) {
    const uint16_t sign = (uint16_t)((byte & 0x80) << 8), bits = byte & 0x7f;
    const uint16_t shifted = (uint16_t)(bits << 7), doubled = (uint16_t)((bits - 4) * 256);
    const uint16_t magnitude = format == LB_E5M2FNUZ && bits >= 8 ? doubled : shifted;
    const bool is_nan = format == LB_E4M3FN ? bits == 0x7f : byte == 0x80;
    return (uint16_t)(format == LB_E5M2 ? byte << 8 : sign | magnitude | (-is_nan & 0x7e00));
}

static inline float lb_half_unit(lb_format format) {
    return format == LB_E4M3FNUZ ? 128.0f : format == LB_E4M3FN ? 256.0f : 1.0f;
}
