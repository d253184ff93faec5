/* The kernels that are compiled once for each instruction set, and the choice among them. */
#pragma once

#include "formats.h"
#include "gemm/window.h"

enum {
    LB_CHUNK_DEPTH = 256, /* weights are decoded this far at a time, so that they stay in the L1 cache */
    LB_CHUNK_PANELS = 4,  /* and at most this many panels at a time */
    LB_BLOCK_PANELS = 8,  /* the most panels whose sums are finished together */
    /* The floats from one row of those sums to the next. An odd number of lines spreads them over the cache.
     */
    LB_SUM_STRIDE = (LB_BLOCK_PANELS + 1) * LB_PANEL,
};

/* A row of integer activations is a run of blocks: the values, then this tail. */
typedef struct {
    float step;   /* an activation is its integer times this */
    float sum;    /* int8: the sum of the rounded activations */
    int32_t seed; /* int8: where a dot product starts, to take off the offset of the unsigned codes */
    int32_t unused;
} lb_block_tail;

/* A row of `depth` values, padded and cut into blocks of `block`. The last block may be short. */
typedef struct {
    lb_row_kind kind;
    size_t depth, padded_depth, block, bytes;
} lb_row_layout;

static inline lb_row_layout lb_lay_out_row(const lb_weights *w, lb_row_kind kind, size_t depth) {
    if (kind == LB_FLOAT_ROWS) return (lb_row_layout){kind, depth, depth, 0, depth * sizeof(float)};
    const bool by_group = kind == LB_INT8_ROWS, is_wide = lb_is_int16(kind);
    const size_t padded = lb_round_up(depth, by_group ? w->group_size : LB_PANEL);
    const size_t block = is_wide    ? LB_CHUNK_DEPTH
                         : by_group ? lb_min(w->group_size, LB_INT8_BLOCK)
                                    : LB_INT8_BLOCK;
    return (lb_row_layout){kind, depth, padded, block,
                           (padded << is_wide) + lb_ceil_div(padded, block) * sizeof(lb_block_tail)};
}

/* sums[row][column] += (up to LB_CHUNK_DEPTH values of each row) x (the same depths of adjacent panels) */
typedef struct {
    const uint8_t *weights, *next_weights; /* the second is prefetched meanwhile */
    const uint8_t *scales;                 /* the first group's, or the header of a format without groups */
    size_t panels, panel_bytes;            /* a count that lb_chunk_panels gave, and their stride */
    size_t weight_bytes, depth;            /* of each panel */
    const uint8_t *const *rows;
    size_t row_count, row_offset_bytes;
    float *sums;
    size_t sum_stride; /* from one row to the next. Integer rows need it to be LB_SUM_STRIDE. */
    bool is_first;     /* the sums hold nothing yet */
} lb_chunk;

typedef enum {
    LB_IDENTITY,
    LB_RELU,
    LB_GELU_ERF,
    LB_GELU_TANH,
    LB_SILU,
    LB_SIGMOID,
    LB_HARD_SWISH,
    LB_HARD_SIGMOID,
    LB_CLIP,
    LB_ACTIVATION_COUNT
} lb_activation_kind;

/* The hard sigmoid is alpha * x + beta, kept within 0 and 1. Clip keeps x within alpha and beta. */
typedef struct {
    lb_activation_kind kind;
    float alpha, beta;
} lb_activation;

/* output[row] = activation(sums[row] * factors + bias + residual[row]). The first three are padded to whole
 * panels, and the rows of sums are LB_SUM_STRIDE apart. */
typedef struct {
    const float *sums, *factors, *bias;
    const float *residual; /* or NULL */
    float *output;
    const size_t *row_indices;
    size_t row_count, row_stride, columns;
    lb_activation activation;
} lb_epilogue;

typedef enum { LB_WEIGHTED_SUM, LB_MAXIMUM, LB_MEAN, LB_MEAN_WITH_PADDING } lb_reduction;

/* A window that treats each channel by itself: a depthwise convolution, or pooling. */
typedef struct {
    lb_window window;
    lb_reduction reduction;
    size_t channels;
    const float *input;
    const float *weights;  /* for a weighted sum: [tap][channels], followed by the bias */
    const float *residual; /* or NULL */
    lb_activation activation;
    float *output;
} lb_channelwise;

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
    /* `needs_floats` says of each row whether rounding lost too much; it must then take the float path. */
    void (*round_rows)(const lb_row_layout *, const float *x, size_t stride, size_t count, uint8_t *out,
                       uint8_t *needs_floats);
    void (*accumulate)(const lb_weights *, lb_row_kind, const lb_chunk *);
    /* A chunk of one panel as floats, [depth][16], before its column factors. Writes whole depth steps. */
    void (*decode_panel)(const lb_weights *, const lb_chunk *, float *out);
    void (*reduce_windows)(const lb_channelwise *, size_t image, size_t output_row);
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
