/* The attributes that describe a sliding window, with the names and meanings that ONNX gives them. */
#pragma once

#include "gemm/window.h"
#include "ort/binding.h"

enum { LB_EXPLICIT_PADS, LB_SAME_UPPER, LB_SAME_LOWER };

typedef struct {
    lb_window window;
    size_t pads[4];
    int auto_pad;
    bool ceil_mode;
    bool may_overhang; /* as ONNX Runtime's pools do, take an image a little smaller than the window */
} lb_window_attributes;

static inline ort_status *lb_read_window(const ort_node *node, lb_window_attributes *out) {
    static const char *const modes[] = {"NOTSET", "SAME_UPPER", "SAME_LOWER", NULL};
    LB_TRY(lb_choice_attribute(node, "auto_pad", modes, &out->auto_pad));
    out->ceil_mode = lb_int_attribute(node, "ceil_mode", 0) != 0;
    LB_TRY(lb_sizes_attribute(node, "kernel_shape", 2, 1, out->window.kernel));
    LB_TRY(lb_sizes_attribute(node, "strides", 2, 1, out->window.strides));
    LB_TRY(lb_sizes_attribute(node, "dilations", 2, 1, out->window.dilations));
    return out->auto_pad == LB_EXPLICIT_PADS ? lb_sizes_attribute(node, "pads", 4, 0, out->pads) : NULL;
}

/* Fits the window to images of [batch, height, width, channels], and changes their size to the output's. */
static inline ort_status *lb_fit_window(const lb_window_attributes *a, lb_tensor *images, lb_window *w) {
    if (images->rank != 4) return lb_refuse("images must have 4 dimensions, not %zu", images->rank);
    *w = a->window;
    for (size_t axis = 0; axis < 2; axis++) {
        const size_t size = w->input[axis] = (size_t)images->dims[1 + axis], stride = w->strides[axis];
        const size_t span = (w->kernel[axis] - 1) * w->dilations[axis] + 1;
        size_t before = a->pads[axis], after = a->pads[2 + axis];
        if (a->auto_pad != LB_EXPLICIT_PADS && size) {
            const size_t reach = (size - 1) / stride * stride + span, total = reach - lb_min(reach, size);
            before = (total + (a->auto_pad == LB_SAME_LOWER)) / 2;
            after = total - before;
        }
        const size_t padded = before + size + after;
        const int64_t room = (int64_t)padded - (int64_t)span, step = (int64_t)stride;
        int64_t count = (room + (a->ceil_mode && room > 0 ? step - 1 : 0)) / step + 1;
        if (a->ceil_mode && (count - 1) * step >= (int64_t)(before + size)) count--;
        if (count < 0 || (room < 0 && !a->may_overhang))
            return lb_refuse("the image is smaller than the window");
        if (room < 0) w->kernel[axis] = lb_ceil_div(padded, w->dilations[axis]);
        w->pads_before[axis] = before;
        w->output[axis] = (size_t)(images->dims[1 + axis] = count);
    }
    return NULL;
}
