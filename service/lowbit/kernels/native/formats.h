/* Weight formats: the traits of each, and the layout of a compressed matrix, which is the same on every CPU.
 *
 * A matrix of `columns` outputs by `depth` inputs is cut into panels of 16 columns. A panel is a run of
 * 64-byte lines along the depth. docs/bundle.md describes the bytes of each format. */
#pragma once

#include "scalar.h"

enum {
    LB_PANEL = 16,
    LB_LINE_BYTES = 64,
    LB_INT8_BLOCK = 64, /* the most int8 activations that share a step */
};

/* Indices into lb_formats, and into each instruction set's table of decoders. */
typedef enum {
    LB_FP16,
    LB_E4M3FNUZ,
    LB_E4M3FN,
    LB_E5M2FNUZ,
    LB_E5M2,
    LB_INT4,
    LB_INT8,
    LB_FP32,
    LB_FORMAT_COUNT
} lb_format_id;

/* The type in which activations are multiplied. simd/round.h says what limits the bounded kinds. */
typedef enum {
    LB_FLOAT_ROWS,
    LB_INT16_ROWS,
    LB_BOUNDED_INT16_ROWS,
    LB_INT8_ROWS,
    LB_BOUNDED_INT8_ROWS
} lb_row_kind;

static inline bool lb_is_int16(lb_row_kind kind) {
    return kind == LB_INT16_ROWS || kind == LB_BOUNDED_INT16_ROWS;
}

/* The values of an fp8 format at one scale. */
typedef struct {
    int mantissa_bits;
    float smallest_normal, largest;
    bool has_infinity;
} lb_fp8_grid;

typedef struct lb_weights lb_weights;

typedef struct {
    const char *name;
    /* The depths in one line, after a panel's header. 0 for a grouped format, which has no header. */
    size_t line_depth;
    size_t depth_step;  /* unless it is grouped, depths are padded to a multiple of this */
    size_t scale_depth; /* if the header has scales, the depths that share one */
    lb_row_kind fastest_rows;
    /* Integer rows only for a node that asks, with each column's integers scaled to its peak. */
    bool integers_on_request;
    /* What turns a decoded code into a weight, besides the scales: on the float and the integer path. */
    float float_unit, integer_unit;
    void (*decode_column)(const lb_weights *, const uint8_t *panel, size_t lane, float *out);
    lb_fp8_grid fp8; /* all zeros for other formats */
} lb_format;

extern const lb_format lb_formats[LB_FORMAT_COUNT];

typedef struct {
    int8_t log2_scale[LB_PANEL]; /* a weight is its stored value times 2^-log2_scale */
    uint8_t float_only;          /* the integer path cannot hold this panel's values */
    uint8_t unused[15];
    union {
        uint8_t peak_exponent[LB_PANEL]; /* fp16: the exponent field of the column's largest half */
        uint16_t scales[LB_PANEL];       /* int8: the first group's, as halves. The other groups' follow. */
    };
} lb_panel_header;

struct lb_weights {
    const lb_format *format;
    size_t columns, depth, group_size, header_bytes, panel_bytes;
    const uint8_t *data;
};

/* NULL if there is no such format. */
const lb_format *lb_find_format(const char *name);
/* False if the shape or the group size is not valid. */
bool lb_weights_init(lb_weights *, const lb_format *, int64_t columns, int64_t depth, int64_t group_size);
/* For each of a panel's columns, what its sums of `kind` must be multiplied by. */
void lb_column_factors(const lb_weights *, size_t panel, lb_row_kind kind, float *out);

static inline size_t lb_panel_count(const lb_weights *w) { return lb_ceil_div(w->columns, LB_PANEL); }
static inline const uint8_t *lb_panel(const lb_weights *w, size_t i) { return w->data + i * w->panel_bytes; }
static inline size_t lb_group_bytes(size_t group_size) { return group_size * LB_PANEL / 2 + LB_LINE_BYTES; }
static inline bool lb_is_grouped(const lb_format *format) { return !format->line_depth; }

static inline const lb_panel_header *lb_header(const lb_weights *w, size_t panel) {
    return (const lb_panel_header *)lb_panel(w, panel);
}

static inline bool lb_is_float_only(const lb_weights *w, size_t panel) {
    return !lb_is_grouped(w->format) && lb_header(w, panel)->float_only;
}

/* Depths are padded to a multiple of this. */
static inline size_t lb_depth_step(const lb_weights *w) {
    return lb_is_grouped(w->format) ? w->group_size : w->format->depth_step;
}

/* A product can start at any depth that is a multiple of this. */
static inline size_t lb_depth_alignment(const lb_weights *w) {
    return w->format->scale_depth ? w->format->scale_depth : lb_depth_step(w);
}

/* Where, in a panel, the weights from depth `k` start. */
static inline size_t lb_depth_offset(const lb_weights *w, size_t k) {
    if (lb_is_grouped(w->format)) return lb_ceil_div(k, w->group_size) * lb_group_bytes(w->group_size);
    return w->header_bytes + lb_round_up(k, lb_depth_step(w)) / w->format->line_depth * LB_LINE_BYTES;
}

/* Where, in a panel, the scales of the group that starts at depth `k` are. 0 for a format without any. */
static inline size_t lb_scales_offset(const lb_weights *w, size_t k) {
    if (lb_is_grouped(w->format)) return lb_depth_offset(w, k) + w->group_size * LB_PANEL / 2;
    if (!w->format->scale_depth) return 0;
    return offsetof(lb_panel_header, scales) + k / w->format->scale_depth * LB_PANEL * sizeof(uint16_t);
}

/* One column's `depth` values, decoded without SIMD. */
static inline void lb_decode_column(const lb_weights *w, size_t column, float *out) {
    w->format->decode_column(w, lb_panel(w, column / LB_PANEL), column % LB_PANEL, out);
}

/* Every fp8 value, divided by its format's float_unit, is a half. */
static inline uint16_t lb_half_from_fp8(lb_format_id id, uint16_t byte) {
    const uint16_t sign = (uint16_t)((byte & 0x80) << 8), bits = byte & 0x7f;
    const uint16_t shifted = (uint16_t)(bits << 7), doubled = (uint16_t)((bits - 4) * 256);
    const uint16_t magnitude = id == LB_E5M2FNUZ && bits >= 8 ? doubled : shifted;
    const bool is_nan = id == LB_E4M3FN ? bits == 0x7f : byte == 0x80;
    return (uint16_t)(id == LB_E5M2 ? byte << 8 : sign | magnitude | (-is_nan & 0x7e00));
}
