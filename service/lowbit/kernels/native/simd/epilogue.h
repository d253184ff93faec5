/* Turns a block's sums into output: scale, bias, residual and activation. */
#pragma once

#include "simd/math.h"

/* Rows are too far apart for the hardware to see them coming. */
enum { PREFETCHED_ROWS = 4 };

/* `n` vectors of `count` columns each, from column `k` of one row. */
INLINE void finish_vectors(const lb_epilogue *e, lb_activation activation, size_t row, size_t k, size_t n,
                           size_t count) {
    const size_t at = e->row_indices[row] * e->row_stride + k;
    const size_t ahead = e->row_indices[lb_min(row + PREFETCHED_ROWS, e->row_count - 1)] * e->row_stride + k;
    floats y[ABREAST];
    EACH_VECTOR {
        const size_t column = k + v * LB_PANEL;
        __builtin_prefetch(e->output + ahead + v * LB_PANEL, 1);
        y[v] = fmadd(load(e->sums + row * LB_SUM_STRIDE + column), load(e->factors + column),
                     load(e->bias + column));
    }
    if (e->residual) EACH_VECTOR {
            __builtin_prefetch(e->residual + ahead + v * LB_PANEL);
            y[v] = add(y[v], load_some(e->residual + at + v * LB_PANEL, count, 0.0f));
        }
    activate(activation, y, n);
    EACH_VECTOR store_some(e->output + at + v * LB_PANEL, count, y[v]);
}

INLINE void finish_rows(const lb_epilogue e, lb_activation_kind kind) {
    const lb_activation activation = {kind, e.activation.alpha, e.activation.beta};
    const size_t wide = e.columns - e.columns % (ABREAST * LB_PANEL);
    for (size_t row = 0; wide && row < e.row_count; row++)
        for (size_t k = 0; k < wide; k += ABREAST * LB_PANEL)
            finish_vectors(&e, activation, row, k, ABREAST, LB_PANEL);
    size_t k = wide;
    for (; k + LB_PANEL <= e.columns; k += LB_PANEL)
        for (size_t row = 0; row < e.row_count; row++) finish_vectors(&e, activation, row, k, 1, LB_PANEL);
    for (size_t row = 0; k < e.columns && row < e.row_count; row++)
        finish_vectors(&e, activation, row, k, 1, e.columns - k);
}

static void apply_epilogue(const lb_epilogue *e) {
    /* A copy of the loop for each activation, which then has no branches. */
    UNROLLED for (lb_activation_kind kind = 0; kind < LB_ACTIVATION_COUNT;
                  kind++) if (e->activation.kind == kind) finish_rows(*e, kind);
}
