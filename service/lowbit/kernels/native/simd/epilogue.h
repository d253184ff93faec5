/* Turns a chunk's sums into output: scale, bias, residual and activation. */
#pragma once

#include "simd/math.h"

INLINE void finish_rows(const lb_epilogue *f, lb_activation activation, size_t columns) {
    const float *sums = f->sums, *const residual = f->residual;
    const size_t *const indices = f->row_indices, stride = f->row_stride;
    float *const output = f->output;
    for (size_t row = 0, count = f->row_count; row < count; row++) {
        const size_t start = indices[row] * stride;
        /* Rows are too far apart for the hardware to see them coming. */
        const size_t ahead = indices[lb_min(row + 8, count - 1)] * stride;
        for (size_t k = 0; k < columns; k += LB_PANEL) {
            if (residual) __builtin_prefetch(residual + ahead + k);
            __builtin_prefetch(output + ahead + k, 1);
        }
        for (size_t k = 0; k < columns; k += LB_PANEL, sums += LB_PANEL) {
            floats y = fmadd(load(sums), load(f->factors + k), load(f->bias + k));
            if (residual) y = add(y, load_some(residual + start + k, columns - k, 0.0f));
            if (activation == LB_RELU) y = greater(splat(0.0f), y);
            if (activation == LB_GELU_ERF || activation == LB_GELU_TANH)
                y = gelu(y, activation == LB_GELU_TANH);
            store_some(output + start + k, columns - k, y);
        }
    }
}

static void apply_epilogue(const lb_epilogue *f) {
    if (f->columns < TILE_PANELS * LB_PANEL) {
        finish_rows(f, f->activation, f->columns);
        return;
    }
    UNROLLED for (lb_activation each = LB_IDENTITY; each <= LB_GELU_TANH; each++) if (f->activation == each)
        finish_rows(f, each, TILE_PANELS * LB_PANEL);
}
