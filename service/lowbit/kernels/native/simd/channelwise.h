/* Depthwise convolution and pooling, a few vectors of channels at a time. */
#pragma once

#include <math.h>

#include "simd/math.h"

enum { MOST_VECTORS = 4 };

/* One output pixel's window: the part of it that lies inside the image. Strides are in floats. */
typedef struct {
    const float *input, *weights, *bias, *residual;
    float *output;
    size_t height, width, input_strides[2], weight_strides[2];
    float mean_factor;
} pixel;

/* `n` vectors of `count` channels each. They are adjacent channels of one pixel or, `across`, the same
 * channels of adjacent pixels, which then share their weights. */
INLINE void reduce_vectors(const lb_channelwise *c, lb_reduction reduction, const pixel *p, size_t n,
                           size_t count, bool across) {
    const size_t output_step = across ? c->channels : LB_PANEL, weight_step = across ? 0 : LB_PANEL;
    const size_t input_step = across ? c->channels * c->window.strides[1] : LB_PANEL;
#define LOAD(pointer, step) load_some((pointer) + v * (step), count, 0.0f)
    floats y[MOST_VECTORS], totals[MOST_VECTORS] = {0};
    EACH_VECTOR y[v] = reduction == LB_WEIGHTED_SUM ? LOAD(p->bias, weight_step)
                                                    : splat(reduction == LB_MAXIMUM ? -INFINITY : 0.0f);
    for (size_t i = 0; i < p->height; i++) {
        for (size_t j = 0; j < p->width; j++) EACH_VECTOR {
                const floats x =
                    LOAD(p->input + i * p->input_strides[0] + j * p->input_strides[1], input_step);
                if (reduction == LB_WEIGHTED_SUM)
                    y[v] = fmadd(
                        x,
                        LOAD(p->weights + i * p->weight_strides[0] + j * p->weight_strides[1], weight_step),
                        y[v]);
                else
                    y[v] = reduction == LB_MAXIMUM ? with_nans_of(greater(x, y[v]), x) : add(y[v], x);
            }
        /* A mean adds each row by itself. One running sum would drift by 1% over a million pixels. */
        if (reduction == LB_MEAN) EACH_VECTOR totals[v] = add(totals[v], y[v]), y[v] = splat(0.0f);
    }
    if (reduction == LB_MEAN) EACH_VECTOR y[v] = mul(totals[v], splat(p->mean_factor));
    if (reduction == LB_WEIGHTED_SUM) {
        if (p->residual) EACH_VECTOR y[v] = add(y[v], LOAD(p->residual, output_step));
        UNROLLED for (size_t v = 0; v < n; v += ABREAST) activate(c->activation, y + v, lb_min(n, ABREAST));
    }
    EACH_VECTOR store_some(p->output + v * output_step, count, y[v]);
#undef LOAD
}

/* One output row. Keeping to a few channels for all of it keeps their weights and inputs in the L1 cache. */
INLINE void reduce_row(const lb_channelwise *c, lb_reduction reduction, size_t image, size_t output_row,
                       size_t first, size_t vectors, size_t count) {
    const lb_window *w = &c->window;
    const size_t channels = c->channels;
    const lb_span down = lb_window_span(w, 0, output_row);
    const size_t reach = (w->kernel[1] - 1) * w->dilations[1] + (MOST_VECTORS - 1) * w->strides[1];
    pixel p = {.height = down.end - down.first,
               .input_strides = {w->dilations[0] * w->input[1] * channels, w->dilations[1] * channels},
               .weight_strides = {w->kernel[1] * channels, channels}};
    for (size_t column = 0; column < w->output[1];) {
        const lb_span across = lb_window_span(w, 1, column);
        const size_t at = ((image * w->output[0] + output_row) * w->output[1] + column) * channels + first;
        p.width = across.end - across.first;
        if (p.height && p.width)
            p.input = c->input +
                      ((image * w->input[0] + down.source) * w->input[1] + across.source) * channels + first;
        p.output = c->output + at;
        if (reduction == LB_WEIGHTED_SUM) {
            if (p.height && p.width)
                p.weights = c->weights + (down.first * w->kernel[1] + across.first) * channels + first;
            p.bias = c->weights + lb_taps(w) * channels + first;
            p.residual = c->residual ? c->residual + at : NULL;
        }
        if (reduction == LB_MEAN)
            p.mean_factor = 1.0f / (float)(c->reduction == LB_MEAN ? p.height * p.width : lb_taps(w));
        const bool is_inside = p.height && p.width == w->kernel[1] && across.source + reach < w->input[1];
        if (reduction == LB_WEIGHTED_SUM && is_inside && column + MOST_VECTORS <= w->output[1]) {
            pixel q = p;
            for (size_t v = 0; v < vectors; v++) {
                reduce_vectors(c, reduction, &q, MOST_VECTORS, count, true);
                q.input += count, q.weights += count, q.bias += count, q.output += count;
                if (q.residual) q.residual += count;
            }
            column += MOST_VECTORS;
        } else {
            reduce_vectors(c, reduction, &p, vectors, count, false);
            column++;
        }
    }
}

INLINE void reduce_all_channels(const lb_channelwise c, lb_reduction reduction, size_t image, size_t row) {
    if (c.channels < LB_PANEL) return reduce_row(&c, reduction, image, row, 0, 1, c.channels);
    /* The last vectors overlap those before them, and write the same values again. */
    for (size_t first = 0, vectors; first < c.channels; first += vectors * LB_PANEL) {
        const size_t left = lb_min(lb_ceil_div(c.channels - first, LB_PANEL), c.channels / LB_PANEL);
        vectors = left >= MOST_VECTORS ? MOST_VECTORS : left >= 2 ? 2 : 1;
        first = lb_min(first, c.channels - vectors * LB_PANEL);
        UNROLLED for (size_t each = 1; each <= MOST_VECTORS; each *= 2) if (vectors == each)
            reduce_row(&c, reduction, image, row, first, each, LB_PANEL);
    }
}

static void reduce_windows(const lb_channelwise *c, size_t image, size_t output_row) {
    if (c->reduction == LB_WEIGHTED_SUM)
        reduce_all_channels(*c, LB_WEIGHTED_SUM, image, output_row);
    else if (c->reduction == LB_MAXIMUM)
        reduce_all_channels(*c, LB_MAXIMUM, image, output_row);
    else
        reduce_all_channels(*c, LB_MEAN, image, output_row);
}
