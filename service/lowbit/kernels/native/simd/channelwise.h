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

/* `vectors` of `count` channels each, from channel `first`. */
INLINE void reduce_channels(const lb_channelwise *c, lb_reduction reduction, const pixel *p, size_t first,
                            size_t vectors, size_t count) {
#define EACH_VECTOR UNROLLED for (size_t v = 0; v < vectors; v++)
#define LOAD(pointer) load_some((pointer) + first + v * LB_PANEL, count, 0.0f)
    floats y[MOST_VECTORS];
    EACH_VECTOR y[v] =
        reduction == LB_WEIGHTED_SUM ? LOAD(p->bias) : splat(reduction == LB_MAXIMUM ? -INFINITY : 0.0f);
    for (size_t i = 0; i < p->height; i++)
        for (size_t j = 0; j < p->width; j++) EACH_VECTOR {
                const floats x = LOAD(p->input + i * p->input_strides[0] + j * p->input_strides[1]);
                if (reduction == LB_WEIGHTED_SUM)
                    y[v] = fmadd(x, LOAD(p->weights + i * p->weight_strides[0] + j * p->weight_strides[1]),
                                 y[v]);
                else
                    y[v] = reduction == LB_MAXIMUM ? with_nans_of(greater(x, y[v]), x) : add(y[v], x);
            }
    EACH_VECTOR {
        if (reduction == LB_MEAN) y[v] = mul(y[v], splat(p->mean_factor));
        if (reduction == LB_WEIGHTED_SUM)
            y[v] = activate(c->activation, p->residual ? add(y[v], LOAD(p->residual)) : y[v]);
        store_some(p->output + first + v * LB_PANEL, count, y[v]);
    }
#undef LOAD
}

INLINE void reduce_row(const lb_channelwise c, lb_reduction reduction, size_t image, size_t output_row) {
    const lb_window *w = &c.window;
    const size_t channels = c.channels;
    const lb_span down = lb_window_span(w, 0, output_row);
    pixel p = {.height = down.end - down.first,
               .input_strides = {w->dilations[0] * w->input[1] * channels, w->dilations[1] * channels},
               .weight_strides = {w->kernel[1] * channels, channels}};
    for (size_t column = 0; column < w->output[1]; column++) {
        const lb_span across = lb_window_span(w, 1, column);
        const size_t at = ((image * w->output[0] + output_row) * w->output[1] + column) * channels;
        p.width = across.end - across.first;
        if (p.height && p.width)
            p.input =
                c.input + ((image * w->input[0] + down.source) * w->input[1] + across.source) * channels;
        p.output = c.output + at;
        if (reduction == LB_WEIGHTED_SUM) {
            p.weights = c.weights + (down.first * w->kernel[1] + across.first) * channels;
            p.bias = c.weights + lb_taps(w) * channels;
            p.residual = c.residual ? c.residual + at : NULL;
        }
        if (reduction == LB_MEAN)
            p.mean_factor = 1.0f / (float)(c.reduction == LB_MEAN ? p.height * p.width : lb_taps(w));
        size_t first = 0;
        for (; first + MOST_VECTORS * LB_PANEL <= channels; first += MOST_VECTORS * LB_PANEL)
            reduce_channels(&c, reduction, &p, first, MOST_VECTORS, LB_PANEL);
        if (channels < LB_PANEL) {
            reduce_channels(&c, reduction, &p, 0, 1, channels);
            continue;
        }
        /* The last vectors overlap those before them, and write the same values again. */
        while (first < channels) {
            const size_t vectors = channels - first > LB_PANEL && channels >= 2 * LB_PANEL ? 2 : 1;
            first = lb_min(first, channels - vectors * LB_PANEL);
            vectors == 2 ? reduce_channels(&c, reduction, &p, first, 2, LB_PANEL)
                         : reduce_channels(&c, reduction, &p, first, 1, LB_PANEL);
            first += vectors * LB_PANEL;
        }
    }
}

static void reduce_windows(const lb_channelwise *c, size_t image, size_t output_row) {
    if (c->reduction == LB_WEIGHTED_SUM)
        reduce_row(*c, LB_WEIGHTED_SUM, image, output_row);
    else if (c->reduction == LB_MAXIMUM)
        reduce_row(*c, LB_MAXIMUM, image, output_row);
    else
        reduce_row(*c, LB_MEAN, image, output_row);
}
