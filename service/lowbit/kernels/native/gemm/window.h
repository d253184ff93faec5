/* The geometry of a window that slides over channels-last images. A tap is one place in the window. */
#pragma once

#include "scalar.h"

/* Each pair is (height, width). */
typedef struct {
    size_t input[2], output[2], kernel[2], strides[2], dilations[2], pads_before[2];
} lb_window;

/* Along one axis, the taps from `first` to `end` lie inside the image, and the first reads `source`. */
typedef struct {
    size_t first, end, source;
} lb_span;

static inline size_t lb_taps(const lb_window *w) { return w->kernel[0] * w->kernel[1]; }

static inline lb_span lb_window_span(const lb_window *w, size_t axis, size_t position) {
    const size_t step = w->dilations[axis], size = w->input[axis];
    /* Places before the image wrap around, so that one comparison finds the padding on both sides. */
    const size_t start = position * w->strides[axis] - w->pads_before[axis];
    size_t first = 0, end = w->kernel[axis];
    while (first < end && start + first * step >= size) first++;
    while (first < end && start + (end - 1) * step >= size) end--;
    return (lb_span){first, end, start + first * step};
}
