/* Layer normalization of one row. The variance is taken about the mean, so a large mean costs nothing. */
#pragma once

#include "simd/math.h"

/* Runs `body` on each vector of the row: `count` values from `k`, which are the v-th of those abreast. */
#define EACH_VECTOR_OF_ROW(body)                                                            \
    do {                                                                                    \
        size_t k = 0;                                                                       \
        while (k + ABREAST * LB_PANEL <= size)                                              \
            UNROLLED for (size_t v = 0, count = LB_PANEL; v < ABREAST; v++, k += LB_PANEL)  \
                body for (size_t v = 0, count; count = size - k, k < size; k += LB_PANEL) { \
                (void)v;                                                                    \
                body                                                                        \
            }                                                                               \
    } while (0)

INLINE float total_of(const floats *sums) {
    floats total = sums[0];
    UNROLLED for (size_t v = 1; v < ABREAST; v++) total = add(total, sums[v]);
    return lane_total(total);
}

static void normalize(const lb_norm *n) {
    const size_t size = n->size;
    const float *const x = n->x, *const residual = n->residual, *const scale = n->scale,
                       *const bias = n->bias;
    float *const y = n->output;
    floats totals[ABREAST] = {0}, squares[ABREAST] = {0};
    EACH_VECTOR_OF_ROW({
        floats sum = load_some(x + k, count, 0.0f);
        if (residual) sum = add(sum, load_some(residual + k, count, 0.0f));
        store_some(y + k, count, sum);
        totals[v] = add(totals[v], sum);
    });
    const float mean = total_of(totals) / (float)size;
    EACH_VECTOR_OF_ROW({
        const floats deviation = sub(load_some(y + k, count, mean), splat(mean));
        squares[v] = fmadd(deviation, deviation, squares[v]);
    });
    const floats factor = splat(1.0f / sqrtf(total_of(squares) / (float)size + n->epsilon));
    EACH_VECTOR_OF_ROW({
        const floats unit = mul(sub(load_some(y + k, count, 0.0f), splat(mean)), factor);
        const floats shift = bias ? load_some(bias + k, count, 0.0f) : splat(0.0f);
        store_some(y + k, count, fmadd(unit, load_some(scale + k, count, 0.0f), shift));
    });
}
