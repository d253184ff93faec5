/* The kernels that are compiled once for each instruction set, and the choice among them. */
#pragma once

#include "formats.h"

enum {
    LB_CHUNK_DEPTH = 256, /* weights are decoded this far at a time, so that they stay in the L1 cache */
    LB_CHUNK_PANELS = 4,  /* and at most this many panels at a time */
    LB_INT8_BLOCK = 64,   /* the most int8 activations that share a step */
};

/* A row of integer activations is a run of blocks: the values, then this tail. */
typedef struct {
    float step;   /* an activation is its integer times this */
    float sum;    /* int8: the sum of the rounded activations */
    int32_t seed; /* int8: what makes a dot product with the codes into one with (code - 8) */
    int32_t unused;
} lb_block_tail;

static inline size_t lb_int8_block(const lb_weights *w) {
    return w->group_size < LB_INT8_BLOCK ? w->group_size : LB_INT8_BLOCK;
}

/* The bytes that the first `k` values of a row take. */
static inline size_t lb_row_bytes(const lb_weights *w, lb_row_kind kind, size_t k) {
    if (kind == LB_FLOAT_ROWS) return k * sizeof(float);
    if (kind == LB_INT16_ROWS)
        return 2 * lb_round_up(k, 16) + lb_ceil_div(k, LB_CHUNK_DEPTH) * sizeof(lb_block_tail);
    size_t padded = lb_round_up(k, w->group_size);
    return padded + padded / lb_int8_block(w) * sizeof(lb_block_tail);
}

/* sums[row][panel][16] += (up to LB_CHUNK_DEPTH values of each row) x (the same depths of adjacent panels) */
typedef struct {
    const uint8_t *weights, *next_weights; /* the second is prefetched meanwhile */
    size_t panels, panel_bytes;            /* a count that lb_chunk_panels gave, and their stride */
    size_t weight_bytes, depth;            /* of each panel */
    const uint8_t *const *rows;
    size_t row_count, row_offset_bytes;
    float *sums;
} lb_chunk;

typedef enum { LB_IDENTITY, LB_RELU, LB_GELU_ERF, LB_GELU_TANH } lb_activation;

/* output[row] = activation(sums[row] * factors + bias + residual[row]), for one chunk's columns */
typedef struct {
    const float *sums;
    float factors[LB_CHUNK_PANELS * LB_PANEL], bias[LB_CHUNK_PANELS * LB_PANEL];
    const float *residual; /* or NULL */
    float *output;
    const size_t *row_indices;
    size_t row_count, row_stride, columns;
    lb_activation activation;
} lb_epilogue;

/* One head of attention. Strides are in floats, and are 0 along an axis that is broadcast. */
typedef struct {
    const float *query, *key, *value, *mask; /* the mask may be NULL */
    float *output;
    size_t query_stride, key_stride, value_stride, output_stride, mask_strides[2];
    size_t queries, keys, key_size, value_size;
    float scale;
    bool nan_to_zero;
} lb_head;

/* output = normalize(x + residual) * scale + bias, over `size` values. Only x and scale must be given. */
typedef struct {
    const float *x, *residual, *scale, *bias;
    float *output;
    size_t size;
    float epsilon;
} lb_norm;

typedef struct {
    const char *name;
    size_t tile_panels;
    /* False when rounding would lose too much of the row; it must then take the float path. */
    bool (*round_row)(const lb_weights *, lb_row_kind, const float *row, size_t depth, uint8_t *out);
    void (*accumulate)(const lb_weights *, lb_row_kind, const lb_chunk *);
    void (*apply_epilogue)(const lb_epilogue *);
    void (*round_fp8)(const lb_fp8_grid *, const float *x, size_t count, float *out);
    bool (*attend)(const lb_head *); /* false when memory runs out */
    void (*normalize)(const lb_norm *);
} lb_isa;

/* How many of `available` panels the next chunk takes: a power of two. */
static inline size_t lb_chunk_panels(size_t tile_panels, size_t available) {
    while (tile_panels > available) tile_panels /= 2;
    return tile_panels;
}

/* The best path that this CPU runs, or the one that LOWBIT_ISA names; NULL if it cannot run that one. */
const lb_isa *lb_active_isa(void);
