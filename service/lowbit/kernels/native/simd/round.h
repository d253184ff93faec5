/* Rounds activations: to integers for the fast paths, and to fp8 values for RoundFp8. */
#pragma once

#include <math.h>

/* A row takes the float path when a value is this many times the mean of the ordinary ones, which its
 * block would round away. Ordinary values are all but the zeros and the largest of each block. */
static const float OUTLIER_RATIO = 1024.0f;
/* It does so too when its values are not finite, or so extreme that a step could overflow or vanish. */
static const float LARGEST_SUM = 0x1p100f, SMALLEST_PEAK = 0x1p-80f;

typedef struct {
    floats magnitudes;
    float largest, sum_of_peaks;
} row_statistics;

/* `count` is a multiple of 16. */
INLINE void round_block(lb_row_kind kind, const float *x, size_t count, uint8_t *out, row_statistics *row) {
    floats peaks = splat(0.0f), sums = peaks;
    for (size_t k = 0; k < count; k += LB_PANEL) {
        floats magnitude = absolute(load(x + k));
        peaks = greater(peaks, magnitude);
        row->magnitudes = add(row->magnitudes, magnitude);
    }
    const float peak = largest_lane(peaks);
    row->sum_of_peaks += peak;
    row->largest = peak > row->largest ? peak : row->largest;

    /* For int16 the step is a power of two, which keeps activations that are already fp8 exact. */
    const float reach = peak > 0x1p-100f ? peak : 0x1p-100f;
    const float step = kind == LB_INT8_ROWS
                           ? reach * (1.0f / 127)
                           : lb_float_from_bits(lb_bits_from_float(reach) & 0x7f800000) * 0x1p-10f;
    const floats inverse_step = splat(1.0f / step);
    for (size_t k = 0; k < count; k += LB_PANEL) {
        floats rounded = nearest(mul(load(x + k), inverse_step));
        sums = add(sums, rounded);
        if (kind == LB_INT8_ROWS)
            store_int8(out + k, rounded);
        else
            store_int16(out + 2 * k, rounded);
    }
    lb_block_tail *tail = (lb_block_tail *)(out + (kind == LB_INT8_ROWS ? count : 2 * count));
    tail->step = peak > 0x1p-100f ? step : 0.0f;
    if (kind == LB_INT8_ROWS) {
        tail->sum = lane_total(sums) * tail->step;
        tail->seed = dot4_seed(sums);
    }
}

INLINE bool round_blocks(lb_row_kind kind, size_t block, size_t padded_depth, const float *x, size_t depth,
                         uint8_t *out) {
    const size_t block_bytes = (kind == LB_INT8_ROWS ? block : 2 * block) + sizeof(lb_block_tail);
    row_statistics row = {splat(0.0f), 0.0f, 0.0f};
    for (size_t k = 0; k < padded_depth; k += block, out += block_bytes) {
        const size_t count = lb_min(block, padded_depth - k);
        if (k + block <= depth) {
            round_block(kind, x + k, block, out, &row);
        } else if (k + count <= depth) {
            round_block(kind, x + k, count, out, &row);
        } else {
            float padded[LB_CHUNK_DEPTH] = {0};
            if (k < depth) memcpy(padded, x + k, (depth - k) * sizeof(float));
            round_block(kind, padded, count, out, &row);
        }
    }
    const float ordinary_sum = lane_total(row.magnitudes) - row.sum_of_peaks;
    if (!(ordinary_sum < LARGEST_SUM && row.largest < LARGEST_SUM)) return false;
    if (row.largest == 0.0f) return true;
    if (row.largest <= SMALLEST_PEAK) return false;
    if (row.largest * (float)depth <= OUTLIER_RATIO * ordinary_sum) return true;
    uint32_t nonzero = 0;
    for (size_t k = 0; k < depth; k++) nonzero += x[k] != 0.0f;
    return nonzero > 1 && row.largest * (float)(nonzero - 1) <= OUTLIER_RATIO * ordinary_sum;
}

static bool round_row(const lb_weights *w, lb_row_kind kind, const float *x, size_t depth, uint8_t *out) {
    if (kind == LB_INT16_ROWS)
        return round_blocks(LB_INT16_ROWS, LB_CHUNK_DEPTH, lb_round_up(depth, 16), x, depth, out);
    const size_t padded_depth = lb_round_up(depth, w->group_size);
    if (lb_int8_block(w) == LB_INT8_BLOCK) /* a constant, so that the usual case unrolls */
        return round_blocks(LB_INT8_ROWS, LB_INT8_BLOCK, padded_depth, x, depth, out);
    return round_blocks(LB_INT8_ROWS, lb_int8_block(w), padded_depth, x, depth, out);
}

static void round_fp8(const lb_fp8_grid *grid, const float *restrict x, size_t count, float *restrict out) {
    const float largest = grid->largest, smallest_normal = grid->smallest_normal;
    const float spacing_to_one_bit = lb_power_of_two(23 - grid->mantissa_bits);
    const bool has_infinity = grid->has_infinity;
    for (size_t i = 0; i < count; i++) {
        const float magnitude = fabsf(x[i]), held = magnitude < largest ? magnitude : largest;
        const float binade = lb_float_from_bits(lb_bits_from_float(held) & 0x7f800000);
        /* Adding this pushes the unwanted bits off the end, and the hardware rounds to nearest even. */
        const float shifter = (binade > smallest_normal ? binade : smallest_normal) * spacing_to_one_bit;
        const float rounded = copysignf((held + shifter) - shifter, x[i]);
        out[i] = magnitude < INFINITY ? rounded : has_infinity ? x[i] : NAN;
    }
}
