/* Layer normalization of one row. The variance is taken about the mean, so a large mean costs nothing. */
#pragma once

static void normalize(const lb_norm *n) {
    const size_t size = n->size;
    const float *const x = n->x, *const residual = n->residual, *const scale = n->scale,
                       *const bias = n->bias;
    float *const y = n->output;
    floats totals = splat(0.0f), squares = totals;
    for (size_t k = 0; k < size; k += LB_PANEL) {
        floats sum = load_some(x + k, size - k, 0.0f);
        if (residual) sum = add(sum, load_some(residual + k, size - k, 0.0f));
        store_some(y + k, size - k, sum);
        totals = add(totals, sum);
    }
    const float mean = lane_total(totals) / (float)size;
    for (size_t k = 0; k < size; k += LB_PANEL) {
        const floats deviation = sub(load_some(y + k, size - k, mean), splat(mean));
        squares = fmadd(deviation, deviation, squares);
    }
    const floats factor = splat(1.0f / sqrtf(lane_total(squares) / (float)size + n->epsilon));
    for (size_t k = 0; k < size; k += LB_PANEL) {
        const floats unit = mul(sub(load_some(y + k, size - k, 0.0f), splat(mean)), factor);
        const floats shift = bias ? load_some(bias + k, size - k, 0.0f) : splat(0.0f);
        store_some(y + k, size - k, fmadd(unit, load_some(scale + k, size - k, 0.0f), shift));
    }
}
