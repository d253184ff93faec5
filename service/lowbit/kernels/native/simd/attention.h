/* softmax(scale * query * key' + mask) * value for one head, on the float tile. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "simd/math.h"
#include "simd/tiles.h"

enum { ATTENTION_ROWS = 4 * TILE_ROWS }; /* queries at a time, so that their scores stay in the cache */

static void pack_keys(const lb_head *h, float *restrict panels) {
    for (size_t first = 0; first < h->keys; first += LB_PANEL, panels += h->key_size * LB_PANEL) {
        const size_t count = lb_min(LB_PANEL, h->keys - first), stride = h->key_stride, size = h->key_size;
        const float *restrict key = h->key + first * stride;
        if (count < LB_PANEL) memset(panels, 0, size * LB_PANEL * sizeof(float));
        for (size_t lane = 0; lane < count; lane++)
            _Pragma("GCC unroll 8") for (size_t k = 0; k < size; k++) panels[k * LB_PANEL + lane] =
                key[lane * stride + k];
    }
}

static void pack_values(const lb_head *h, float *panels) {
    for (size_t first = 0; first < h->value_size; first += LB_PANEL)
        for (size_t k = 0; k < h->keys; k++, panels += LB_PANEL)
            store(panels, load_some(h->value + k * h->value_stride + first, h->value_size - first, 0.0f));
}

/* sums[panel][row][16] = rows x panels, for as many panels as one chunk takes; returns their columns. */
static size_t multiply_floats(const uint8_t *const *rows, size_t count, const float *panels, size_t columns,
                              size_t depth, float *sums) {
    const lb_chunk chunk = {.next_weights = (const uint8_t *)panels,
                            .panels = lb_chunk_panels(TILE_PANELS, columns / LB_PANEL),
                            .depth = depth,
                            .rows = rows,
                            .row_count = count,
                            .sums = sums,
                            .is_first = true};
    run_tiles(tiles_of_floats, &chunk,
              &(tile){.weights = (const uint8_t *)panels, .weight_stride_bytes = depth * LB_LINE_BYTES});
    return chunk.panels * LB_PANEL;
}

/* Scales and masks one query's scores for `width` keys from `first`. Keys past the last score -infinity. */
INLINE void mask_scores(const lb_head *h, size_t query, size_t first, size_t width, const float *sums,
                        size_t sum_stride, float *scores) {
    const float *mask = h->mask ? h->mask + query * h->mask_strides[0] : NULL;
    const size_t keys = h->keys;
    const bool by_key = h->mask_strides[1];
    const floats scale = splat(h->scale);
    for (size_t k = first; k < first + width; k += LB_PANEL, sums += sum_stride) {
        floats score = mul(load(sums), scale);
        if (mask) score = add(score, by_key ? load_some(mask + k, keys - k, 0.0f) : splat(*mask));
        store(scores + k, score);
        if (keys - k < LB_PANEL) store(scores + k, load_some(scores + k, keys - k, -INFINITY));
    }
}

/* Turns scores into weights, which are not yet divided by their total, and returns that total. */
INLINE float exponentiate(float *scores, size_t keys) {
    floats peaks = splat(-INFINITY), totals = splat(0.0f);
    for (size_t k = 0; k < keys; k += LB_PANEL) peaks = greater(peaks, load(scores + k));
    const floats peak = splat(largest_lane(peaks));
    for (size_t k = 0; k < keys; k += LB_PANEL) {
        const floats weight = power_of_two(mul(sub(load(scores + k), peak), splat(LOG2_E)));
        store(scores + k, weight);
        totals = add(totals, weight);
    }
    return lane_total(totals);
}

static bool attend(const lb_head *h) {
    const size_t keys = lb_round_up(h->keys, LB_PANEL);
    const size_t value_size = lb_round_up(h->value_size, LB_PANEL);
    float *const memory =
        malloc((keys * (h->key_size + value_size + ATTENTION_ROWS) + LB_PANEL) * sizeof(float));
    if (!memory) return false;
    float *const key_panels = memory + -(uintptr_t)memory % LB_LINE_BYTES / sizeof(float);
    float *const value_panels = key_panels + keys * h->key_size;
    float *const weights = value_panels + keys * value_size;
    pack_keys(h, key_panels);
    pack_values(h, value_panels);

    const uint8_t *rows[ATTENTION_ROWS];
    _Alignas(64) float sums[ATTENTION_ROWS * TILE_PANELS * LB_PANEL], factors[ATTENTION_ROWS];
    for (size_t first = 0; first < h->queries; first += ATTENTION_ROWS) {
        const size_t count = lb_min(ATTENTION_ROWS, h->queries - first);
        for (size_t r = 0; r < count; r++)
            rows[r] = (const uint8_t *)(h->query + (first + r) * h->query_stride);
        for (size_t k = 0, width; k < keys; k += width) {
            width = multiply_floats(rows, count, key_panels + k * h->key_size, keys - k, h->key_size, sums);
            for (size_t r = 0; r < count; r++)
                mask_scores(h, first + r, k, width, sums + r * LB_PANEL, count * LB_PANEL,
                            weights + r * keys);
        }
        for (size_t r = 0; r < count; r++) {
            float total = exponentiate(weights + r * keys, keys);
            if (!keys || (h->nan_to_zero && isnan(total))) {
                memset(weights + r * keys, 0, keys * sizeof(float));
                total = 1.0f;
            }
            factors[r] = 1.0f / total;
            rows[r] = (const uint8_t *)(weights + r * keys);
        }
        for (size_t column = 0, width; column < value_size; column += width) {
            width = multiply_floats(rows, count, value_panels + column * h->keys, value_size - column,
                                    h->keys, sums);
            for (size_t r = 0; r < count; r++)
                for (size_t k = 0; k < width; k += LB_PANEL)
                    store_some(h->output + (first + r) * h->output_stride + column + k,
                               h->value_size - column - k,
                               mul(load(sums + k * count + r * LB_PANEL), splat(factors[r])));
        }
    }
    free(memory);
    return true;
}
