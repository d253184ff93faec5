/* Depthwise convolution and pooling, a few vectors of channels at a time. */
#pragma once

#include <math.h>

#include "simd/math.h"
#include "simd/tiles.h"

enum { MOST_VECTORS = 4 };

/* One output pixel's window: the part of it that lies inside the image. Strides are in floats. */
typedef struct {
    const float *input, *weights, *bias, *residual;
    float *output;
    size_t height, width, input_strides[2], weight_strides[2];
    float mean_factor;
} pixel;

/* `n` adjacent vectors of `count` channels each. */
INLINE void reduce_vectors(const lb_channelwise *c, lb_reduction reduction, const pixel *p, size_t n,
                           size_t count) {
#define LOAD(pointer) load_some((pointer) + v * LB_PANEL, count, 0.0f)
    floats y[MOST_VECTORS], totals[MOST_VECTORS] = {0};
    EACH_VECTOR y[v] =
        reduction == LB_WEIGHTED_SUM ? LOAD(p->bias) : splat(reduction == LB_MAXIMUM ? -INFINITY : 0.0f);
    for (size_t i = 0; i < p->height; i++) {
        for (size_t j = 0; j < p->width; j++) EACH_VECTOR {
                const floats x = LOAD(p->input + i * p->input_strides[0] + j * p->input_strides[1]);
                if (reduction == LB_WEIGHTED_SUM)
                    y[v] = fmadd(x, LOAD(p->weights + i * p->weight_strides[0] + j * p->weight_strides[1]),
                                 y[v]);
                else
                    y[v] = reduction == LB_MAXIMUM ? with_nans_of(greater(x, y[v]), x) : add(y[v], x);
            }
        /* A mean adds each row by itself. One running sum would drift by 1% over a million pixels. */
        if (reduction == LB_MEAN) EACH_VECTOR totals[v] = add(totals[v], y[v]), y[v] = splat(0.0f);
    }
    if (reduction == LB_MEAN) EACH_VECTOR y[v] = mul(totals[v], splat(p->mean_factor));
    if (reduction == LB_WEIGHTED_SUM) {
        if (p->residual) EACH_VECTOR y[v] = add(y[v], LOAD(p->residual));
        UNROLLED for (size_t v = 0; v < n; v += ABREAST) activate(c->activation, y + v, lb_min(n, ABREAST));
    }
    EACH_VECTOR store_some(p->output + v * LB_PANEL, count, y[v]);
#undef LOAD
}

/* One output row. Keeping to a few channels for all of it keeps their weights and inputs in the L1 cache. */
INLINE void reduce_row(const lb_channelwise *c, lb_reduction reduction, size_t image, size_t output_row,
                       size_t first, size_t vectors, size_t count) {
    const lb_window *w = &c->window;
    const size_t channels = c->channels;
    const lb_span down = lb_window_span(w, 0, output_row);
    pixel p = {.height = down.end - down.first,
               .input_strides = {w->dilations[0] * w->input[1] * channels, w->dilations[1] * channels},
               .weight_strides = {w->kernel[1] * channels, channels}};
    for (size_t column = 0; column < w->output[1]; column++) {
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
        reduce_vectors(c, reduction, &p, vectors, count);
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

enum { STRIP_PIXELS = LANES == 16 ? 7 : 4, WIDEST_STRIP_WINDOW = 7 };

/* One vector of channels of STRIP_PIXELS adjacent pixels. Each input is loaded once for all the windows that
 * hold it, and each pixel adds its terms in the same order as in reduce_vectors. */
INLINE void convolve_strip(const lb_channelwise *c, size_t taps, size_t stride, lb_span down, size_t image,
                           size_t left, size_t channel, floats *y) {
    const lb_window *w = &c->window;
    const size_t channels = c->channels, width = w->input[1];
    UNROLLED for (size_t v = 0; v < STRIP_PIXELS; v++) y[v] =
        load(c->weights + lb_taps(w) * channels + channel);
    for (size_t i = down.first, row = down.source; i < down.end; i++, row += w->dilations[0]) {
        const float *weights = c->weights + i * taps * channels + channel;
        const float *input = c->input + (image * w->input[0] + row) * width * channels + channel;
        floats tap[WIDEST_STRIP_WINDOW];
        UNROLLED for (size_t j = 0; j < taps; j++) tap[j] = load(weights + j * channels);
        size_t column = left, at = left * channels;
        UNROLLED for (size_t k = 0; k < (STRIP_PIXELS - 1) * stride + taps; k++, column++, at += channels) {
            OPAQUE(column);
            OPAQUE(at);
            if (column >= width) continue; /* Columns before the image have wrapped around. */
            const floats x = load(input + at);
            UNROLLED for (size_t v = 0; v < STRIP_PIXELS; v++) if (k - v * stride < taps) y[v] =
                fmadd(x, tap[k - v * stride], y[v]);
        }
    }
}

/* One output row. The last strip and the last vector overlap those before them. */
static void convolve_in_strips(const lb_channelwise c, size_t image, size_t row) {
    const lb_window *w = &c.window;
    const lb_span down = lb_window_span(w, 0, row);
    for (size_t k = 0; k < c.channels; k += LB_PANEL)
        for (size_t next = 0; next < w->output[1]; next += STRIP_PIXELS) {
            const size_t channel = lb_min(k, c.channels - LB_PANEL);
            const size_t column = lb_min(next, w->output[1] - STRIP_PIXELS);
            const size_t left = column * w->strides[1] - w->pads_before[1];
            const size_t at = ((image * w->output[0] + row) * w->output[1] + column) * c.channels + channel;
            floats y[STRIP_PIXELS];
#define STRIP(taps, stride) convolve_strip(&c, taps, stride, down, image, left, channel, y)
            if (w->strides[1] == 1)
                w->kernel[1] == 3 ? STRIP(3, 1) : w->kernel[1] == 5 ? STRIP(5, 1) : STRIP(7, 1);
            else
                w->kernel[1] == 3 ? STRIP(3, 2) : STRIP(5, 2);
#undef STRIP
            if (c.residual)
                UNROLLED for (size_t v = 0; v < STRIP_PIXELS; v++) y[v] =
                    add(y[v], load(c.residual + at + v * c.channels));
            UNROLLED for (size_t v = 0; v < STRIP_PIXELS; v += ABREAST)
                activate(c.activation, y + v, lb_min(STRIP_PIXELS - v, ABREAST));
            UNROLLED for (size_t v = 0; v < STRIP_PIXELS; v++) store(c.output + at + v * c.channels, y[v]);
        }
}

static bool suits_strips(const lb_channelwise *c) {
    const lb_window *w = &c->window;
    const size_t taps = w->kernel[1], stride = w->strides[1];
    return c->channels >= LB_PANEL && w->output[1] >= STRIP_PIXELS && w->dilations[1] == 1 &&
           (taps == 3 || taps == 5 ? stride <= 2 : taps == 7 && stride == 1);
}

static void reduce_windows(const lb_channelwise *c, size_t image, size_t output_row) {
    if (c->reduction == LB_WEIGHTED_SUM && suits_strips(c))
        convolve_in_strips(*c, image, output_row);
    else if (c->reduction == LB_WEIGHTED_SUM)
        reduce_all_channels(*c, LB_WEIGHTED_SUM, image, output_row);
    else if (c->reduction == LB_MAXIMUM)
        reduce_all_channels(*c, LB_MAXIMUM, image, output_row);
    else
        reduce_all_channels(*c, LB_MEAN, image, output_row);
}
