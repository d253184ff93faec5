/* Turns a block's sums into output: scale, bias, residual and activation. */
#pragma once

#include "simd/math.h"

/* Rows are too far apart for the hardware to see them coming. */
enum { PREFETCHED_ROWS = 4 };

INLINE void finish_rows(const lb_epilogue e, lb_activation_kind kind) {
    const lb_activation activation = {kind, e.activation.alpha, e.activation.beta};
    const size_t whole = e.columns / LB_PANEL * LB_PANEL;
    for (size_t row = 0; row < e.row_count; row++) {
        const size_t start = e.row_indices[row] * e.row_stride;
        const size_t ahead = e.row_indices[lb_min(row + PREFETCHED_ROWS, e.row_count - 1)] * e.row_stride;
        const float *sums = e.sums + row * LB_PANEL;
        for (size_t k = 0; k < whole; k += LB_PANEL, sums += e.row_count * LB_PANEL) {
            if (e.residual) __builtin_prefetch(e.residual + ahead + k);
            __builtin_prefetch(e.output + ahead + k, 1);
            floats y = fmadd(load(sums), load(e.factors + k), load(e.bias + k));
            if (e.residual) y = add(y, load(e.residual + start + k));
            store(e.output + start + k, activate(activation, y));
        }
    }
}

/* The columns after the last whole panel. */
static void finish_remainder(const lb_epilogue e) {
    const size_t k = e.columns / LB_PANEL * LB_PANEL, count = e.columns - k;
    for (size_t row = 0; row < e.row_count; row++) {
        const size_t at = e.row_indices[row] * e.row_stride + k;
        floats y =
            fmadd(load(e.sums + k * e.row_count + row * LB_PANEL), load(e.factors + k), load(e.bias + k));
        if (e.residual) y = add(y, load_some(e.residual + at, count, 0.0f));
        store_some(e.output + at, count, activate(e.activation, y));
    }
}

static void apply_epilogue(const lb_epilogue *e) {
    /* A copy of the loop for each activation, which then has no branches. */
    UNROLLED for (lb_activation_kind kind = 0; kind < LB_ACTIVATION_COUNT;
                  kind++) if (e->activation.kind == kind) finish_rows(*e, kind);
    if (e->columns % LB_PANEL) finish_remainder(*e);
}
