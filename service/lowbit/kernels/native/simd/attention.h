/* softmax(scale * query * key' + mask) * value for one head, on the float tile. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "simd/math.h"
#include "simd/tiles.h"

enum { ATTENTION_ROWS = 4 * TILE_ROWS }; /* queries at a time, so that their scores stay in the cache */

/* Four values of four keys, turned to four lanes of four lines. */
INLINE void transpose_quads(const float *key, size_t stride, float *out) {
    quad in[4];
    UNROLLED for (size_t i = 0; i < 4; i++) memcpy(&in[i], key + i * stride, sizeof(quad));
    UNROLLED for (size_t i = 0; i < 4; i += 2) {
        const quad a = {in[0][i], in[1][i], in[0][i + 1], in[1][i + 1]},
                   b = {in[2][i], in[3][i], in[2][i + 1], in[3][i + 1]};
        *(quad *)(out + i * LB_PANEL) = (quad){a[0], a[1], b[0], b[1]};
        *(quad *)(out + (i + 1) * LB_PANEL) = (quad){a[2], a[3], b[2], b[3]};
    }
}

static void pack_keys(const lb_head *h, float *restrict panels) {
    for (size_t first = 0; first < h->keys; first += LB_PANEL, panels += h->key_size * LB_PANEL) {
        const size_t count = lb_min(LB_PANEL, h->keys - first), stride = h->key_stride, size = h->key_size;
        const float *restrict key = h->key + first * stride;
        if (count < LB_PANEL) memset(panels, 0, size * LB_PANEL * sizeof(float));
        size_t lane = 0;
        for (; !(size % 4) && lane + 4 <= count; lane += 4)
            for (size_t k = 0; k < size; k += 4)
                transpose_quads(key + lane * stride + k, stride, panels + k * LB_PANEL + lane);
        for (; lane < count; lane++)
            for (size_t k = 0; k < size; k++) panels[k * LB_PANEL + lane] = key[lane * stride + k];
    }
}

static void pack_values(const lb_head *h, float *panels) {
    for (size_t first = 0; first < h->value_size; first += LB_PANEL)
        for (size_t k = 0; k < h->keys; k++, panels += LB_PANEL)
            store(panels, load_some(h->value + k * h->value_stride + first, h->value_size - first, 0.0f));
}

/* out[row][columns] = rows x panels. */
static void multiply_floats(const uint8_t *const *rows, size_t count, const float *panels, size_t columns,
                            size_t depth, float *out) {
    lb_chunk chunk = {
        .depth = depth, .rows = rows, .row_count = count, .sum_stride = columns, .is_first = true};
    for (size_t k = 0; k < columns; k += chunk.panels * LB_PANEL) {
        const uint8_t *weights = (const uint8_t *)(panels + k * depth);
        chunk.panels = lb_chunk_panels(TILE_PANELS, (columns - k) / LB_PANEL);
        chunk.next_weights = TILE_PANELS > 1 ? NULL : weights;
        chunk.sums = out + k;
        run_tiles(tiles_of_floats, &chunk,
                  &(tile){.weights = weights, .weight_stride_bytes = depth * LB_LINE_BYTES});
    }
}

/* Scales and masks one query's scores, and returns the largest. Keys past the last score -infinity. */
INLINE float mask_scores(const lb_head *h, size_t query, float *scores) {
    const float *mask = h->mask ? h->mask + query * h->mask_strides[0] : NULL;
    const size_t keys = h->keys;
    const bool by_key = mask && h->mask_strides[1];
    const floats scale = splat(h->scale), for_all = splat(mask && !by_key ? *mask : 0.0f);
    floats peaks = splat(-INFINITY);
    size_t k = 0;
    for (; k + LB_PANEL <= keys; k += LB_PANEL) {
        const floats score = add(mul(load(scores + k), scale), by_key ? load(mask + k) : for_all);
        store(scores + k, score);
        peaks = greater(peaks, score);
    }
    if (k < keys) {
        const floats score =
            add(mul(load(scores + k), scale), by_key ? load_some(mask + k, keys - k, 0.0f) : for_all);
        store(scores + k, first_lanes(score, keys - k, -INFINITY));
        peaks = greater(peaks, load(scores + k));
    }
    return largest_lane(peaks);
}

/* Turns `n` rows of scores into weights, which are not yet divided by their totals. */
INLINE void exponentiate(float *scores, size_t keys, size_t n, const float *peaks, float *totals) {
    floats sums[ABREAST], x[ABREAST];
    EACH_VECTOR sums[v] = splat(0.0f);
    for (size_t k = 0; k < keys; k += LB_PANEL) {
        EACH_VECTOR x[v] = mul(sub(load(scores + v * keys + k), splat(peaks[v])), splat(LOG2_E));
        power_of_two(x, n);
        EACH_VECTOR store(scores + v * keys + k, x[v]), sums[v] = add(sums[v], x[v]);
    }
    EACH_VECTOR totals[v] = lane_total(sums[v]);
}

static bool attend(const lb_head *h) {
    const size_t keys = lb_round_up(h->keys, LB_PANEL);
    const size_t value_size = lb_round_up(h->value_size, LB_PANEL);
    float *const memory =
        malloc((keys * (h->key_size + value_size) + ATTENTION_ROWS * (keys + value_size) + LB_PANEL) *
               sizeof(float));
    if (!memory) return false;
    float *const key_panels = memory + -(uintptr_t)memory % LB_LINE_BYTES / sizeof(float);
    float *const value_panels = key_panels + keys * h->key_size;
    float *const weights = value_panels + keys * value_size;
    float *const sums = weights + ATTENTION_ROWS * keys;
    pack_keys(h, key_panels);
    pack_values(h, value_panels);

    const uint8_t *rows[ATTENTION_ROWS];
    float peaks[ATTENTION_ROWS], totals[ATTENTION_ROWS];
    for (size_t first = 0; first < h->queries; first += ATTENTION_ROWS) {
        const size_t count = lb_min(ATTENTION_ROWS, h->queries - first);
        for (size_t r = 0; r < count; r++)
            rows[r] = (const uint8_t *)(h->query + (first + r) * h->query_stride);
        multiply_floats(rows, count, key_panels, keys, h->key_size, weights);
        for (size_t r = 0; r < count; r++) peaks[r] = mask_scores(h, first + r, weights + r * keys);
        size_t done = 0;
        for (; done + ABREAST <= count; done += ABREAST)
            exponentiate(weights + done * keys, keys, ABREAST, peaks + done, totals + done);
        for (; done < count; done++)
            exponentiate(weights + done * keys, keys, 1, peaks + done, totals + done);
        for (size_t r = 0; r < count; r++) {
            if (!keys || (h->nan_to_zero && isnan(totals[r]))) {
                memset(weights + r * keys, 0, keys * sizeof(float));
                totals[r] = 1.0f;
            }
            rows[r] = (const uint8_t *)(weights + r * keys);
        }
        multiply_floats(rows, count, value_panels, value_size, h->keys, sums);
        for (size_t r = 0; r < count; r++) {
            const floats factor = splat(1.0f / totals[r]);
            for (size_t k = 0; k < value_size; k += LB_PANEL)
                store_some(h->output + (first + r) * h->output_stride + k, h->value_size - k,
                           mul(load(sums + r * value_size + k), factor));
        }
    }
    free(memory);
    return true;
}
