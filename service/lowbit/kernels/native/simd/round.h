/* Rounds activations: to integers for the fast paths, and to fp8 values for RoundFp8. */
#pragma once

#include <math.h>

#include "simd/math.h"

/* A row takes the float path when a value is this many times the mean of the ordinary ones, which its
 * block would round away. Ordinary values are all but the zeros and the largest of each block. */
static const float OUTLIER_RATIO = 1024.0f;
/* It does so too when its values are not finite, or so extreme that a step could overflow or vanish. */
static const float LARGEST_SUM = 0x1p100f, SMALLEST_PEAK = 0x1p-80f;

/* Bounded int16 rows meet weights below 2^12, so an int32 holds the sum if their magnitudes total under 2^19.
 */
static const float LARGEST_TOTAL = 524000.0f;

/* Bounded int8 rows meet int8 weights. Without VNNI, x86 multiplies bytes in pairs and adds them in 16 bits:
 * one sum for depths 0 and 1 of every four, and one for depths 2 and 3. Every CPU rounds so that neither can
 * go wrong:
 *   - A pair's sum is at most 128, like each of its values, so its products with two codes cannot saturate.
 *   - The values that share a sum have a norm of at most 157, and their weights one of at most 208
 *     (formats/int8.py). By the Cauchy-Schwarz inequality the sum ends within 157 * 208 < 2^15.
 * Rounding adds at most 1 to a pair's sum, and sqrt(32) / 2 to a norm. */
static const float LARGEST_NORM = 154.0f;

typedef struct {
    floats magnitudes;
    float largest, sum_of_peaks;
} row_statistics;

/* The step of `count` values, a multiple of 16. */
INLINE float choose_step(lb_row_kind kind, const float *x, size_t count, row_statistics *row) {
    floats peaks = splat(0.0f), magnitudes = peaks, squares = peaks;
    for (size_t k = 0; k < count; k += LB_PANEL) {
        const floats values = load(x + k), magnitude = absolute(values);
        peaks = greater(peaks, magnitude);
        magnitudes = add(magnitudes, magnitude);
        if (kind == LB_BOUNDED_INT8_ROWS) squares = fmadd(values, values, squares);
    }
    const float peak = largest_lane(peaks);
    row->magnitudes = add(row->magnitudes, magnitudes);
    row->sum_of_peaks += peak;
    row->largest = peak > row->largest ? peak : row->largest;
    if (!(peak > 0x1p-100f)) return 0.0f;
    /* For int16 the step is a power of two, which keeps activations that are already fp8 exact. */
    if (kind == LB_INT16_ROWS) return lb_float_from_bits(lb_bits_from_float(peak) & 0x7f800000) * 0x1p-10f;
    if (kind == LB_INT8_ROWS) return peak * (1.0f / 127);
    if (kind == LB_BOUNDED_INT16_ROWS) {
        const float by_total = lane_total(magnitudes) * (1.0f / LARGEST_TOTAL),
                    by_peak = peak * (1.0f / 32767);
        return by_total > by_peak ? by_total : by_peak;
    }

    /* Where squares would vanish, this bounds the norm of 32 values. Rows where they overflow take floats. */
    if (peak < 0x1p-50f) return peak * (5.66f / LARGEST_NORM);
    for (size_t k = 0; k < count; k += LB_PANEL)
        peaks = greater(peaks, absolute(add(load(x + k), swap_neighbours(load(x + k)))));
    const quad four = fold_sums(squares);
    const float first = four[0] + four[1], second = four[2] + four[3];
    const float by_norm = sqrtf(first > second ? first : second) * (1.0f / LARGEST_NORM);
    const float by_pairs = largest_lane(peaks) * (1.0f / 127);
    return by_norm > by_pairs ? by_norm : by_pairs;
}

/* What makes a dot product with unsigned codes into one with (code - offset). `sums` is the block's integers,
 * added by depth modulo 4. Narrow sums may wrap on the way, which cancels as long as they end in range. */
INLINE int32_t seed_for(quad sums, uint32_t offset) {
    const uint32_t first = (uint32_t)(int64_t)(sums[0] + sums[1]) * -offset,
                   second = (uint32_t)(int64_t)(sums[2] + sums[3]) * -offset;
    return (int32_t)(NARROW_SUMS ? (first & 0xffff) | second << 16 : first + second);
}

INLINE void round_block(lb_row_kind kind, const float *x, size_t count, uint8_t *out, lb_block_tail *tail) {
    const floats inverse_step = splat(tail->step ? 1.0f / tail->step : 0.0f);
    line sums = splat_int32(0);
    for (size_t k = 0; k < count; k += LB_PANEL) {
        const line rounded = to_integers(mul(load(x + k), inverse_step));
        sums = add_integers(sums, rounded);
        lb_is_int16(kind) ? store_int16(out + 2 * k, rounded) : store_int8(out + k, rounded);
    }
    if (lb_is_int16(kind)) return;
    const quad four = fold_sums(to_floats(sums));
    if (kind == LB_INT8_ROWS) tail->sum = (four[0] + four[1] + (four[2] + four[3])) * tail->step;
    tail->seed = seed_for(four, kind == LB_INT8_ROWS ? 8 : 128 - CODE_OFFSET_REMOVED);
}

/* Goes over a row's blocks: with `row` to choose their steps, and then without it to round them. */
INLINE void visit_blocks(lb_row_kind kind, size_t block, const lb_row_layout *layout, const float *x,
                         uint8_t *out, row_statistics *row) {
#define VISIT(values, count)                                                       \
    lb_block_tail *tail = (lb_block_tail *)(out + ((count) << lb_is_int16(kind))); \
    row ? (void)(tail->step = choose_step(kind, values, count, row))               \
        : round_block(kind, values, count, out, tail);                             \
    out = (uint8_t *)(tail + 1)
    const size_t depth = layout->depth, padded_depth = layout->padded_depth;
    size_t k = 0;
    for (; k + block <= depth; k += block) {
        VISIT(x + k, block);
    }
    for (; k < padded_depth; k += block) {
        const size_t count = lb_min(block, padded_depth - k);
        float padded[LB_CHUNK_DEPTH];
        if (k + count > depth)
            for (size_t i = 0; i < count; i += LB_PANEL)
                store(padded + i, k + i < depth ? load_some(x + k + i, depth - k - i, 0.0f) : splat(0.0f));
        VISIT(k + count > depth ? padded : x + k, count);
    }
#undef VISIT
}

INLINE bool suits_integers(lb_row_kind kind, const row_statistics *row, const float *x, size_t depth) {
    const float ordinary_sum = lane_total(row->magnitudes) - row->sum_of_peaks;
    if (!(ordinary_sum < LARGEST_SUM &&
          row->largest < (kind == LB_BOUNDED_INT8_ROWS ? 0x1p60f : LARGEST_SUM)))
        return false;
    if (row->largest == 0.0f) return true;
    if (row->largest <= (kind == LB_BOUNDED_INT8_ROWS ? 0x1p-40f : SMALLEST_PEAK)) return false;
    if (row->largest * (float)depth <= OUTLIER_RATIO * ordinary_sum) return true;
    uint32_t nonzero = 0;
    for (size_t k = 0; k < depth; k++) nonzero += x[k] != 0.0f;
    return nonzero > 1 && row->largest * (float)(nonzero - 1) <= OUTLIER_RATIO * ordinary_sum;
}

/* A step takes long to compute, so those of several rows are under way before the first is used. */
INLINE void round_rows_of(lb_row_kind kind, size_t block, const lb_row_layout layout, const float *x,
                          size_t stride, size_t count, uint8_t *out, uint8_t *needs_floats) {
    const size_t together = lb_ceil_div(2048, layout.depth);
    for (size_t first = 0; first < count; first += together) {
        const size_t end = lb_min(first + together, count);
        for (size_t r = first; r < end; r++) {
            row_statistics row = {splat(0.0f), 0.0f, 0.0f};
            visit_blocks(kind, block, &layout, x + r * stride, out + r * layout.bytes, &row);
            needs_floats[r] = !suits_integers(kind, &row, x + r * stride, layout.depth);
        }
        for (size_t r = first; r < end; r++)
            visit_blocks(kind, block, &layout, x + r * stride, out + r * layout.bytes, NULL);
    }
}

/* The kinds and the usual block sizes are constants, so that their loops unroll. */
static void round_rows(const lb_row_layout *layout, const float *x, size_t stride, size_t count, uint8_t *out,
                       uint8_t *needs_floats) {
    if (layout->kind == LB_INT16_ROWS)
        round_rows_of(LB_INT16_ROWS, LB_CHUNK_DEPTH, *layout, x, stride, count, out, needs_floats);
    else if (layout->kind == LB_BOUNDED_INT16_ROWS)
        round_rows_of(LB_BOUNDED_INT16_ROWS, LB_CHUNK_DEPTH, *layout, x, stride, count, out, needs_floats);
    else if (layout->kind == LB_BOUNDED_INT8_ROWS)
        round_rows_of(LB_BOUNDED_INT8_ROWS, LB_INT8_BLOCK, *layout, x, stride, count, out, needs_floats);
    else if (layout->block == LB_INT8_BLOCK)
        round_rows_of(LB_INT8_ROWS, LB_INT8_BLOCK, *layout, x, stride, count, out, needs_floats);
    else
        round_rows_of(LB_INT8_ROWS, layout->block, *layout, x, stride, count, out, needs_floats);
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
