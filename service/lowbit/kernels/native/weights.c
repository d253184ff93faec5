#include "weights.h"

const char *const lb_format_names[] = {"fp16", "e4m3fnuz", "e4m3fn", "e5m2fnuz", "e5m2", "int4", NULL};

bool lb_weights_init(lb_weights *w, lb_format format, int64_t columns, int64_t depth, int64_t group_size) {
    if (columns < 1 || columns > INT32_MAX || depth < 1 || depth > INT32_MAX) return false;
    if (format == LB_INT4 && (group_size < 16 || group_size > 256 || (group_size & (group_size - 1))))
        return false;
    *w = (lb_weights){format, (size_t)columns, (size_t)depth, (size_t)group_size, 0, NULL};
    w->panel_bytes = lb_depth_offset(w, w->depth);
    return true;
}

static void decode_int4_column(const lb_weights *w, const uint8_t *group, size_t lane, float *out) {
    for (size_t first = 0; first < w->depth; first += w->group_size, group += lb_group_bytes(w->group_size)) {
        const uint16_t *ranges = (const uint16_t *)(group + w->group_size * LB_PANEL / 2);
        float scale = lb_float_from_half(ranges[lane]), bias = lb_float_from_half(ranges[LB_PANEL + lane]);
        for (size_t k = 0; k < w->group_size && first + k < w->depth; k++) {
            int code = group[k / 8 * LB_LINE_BYTES + lane * 4 + k % 4] >> (k & 4) & 15;
            out[first + k] = (float)code * scale + bias;
        }
    }
}

void lb_decode_column(const lb_weights *w, size_t column, float *out) {
    const uint8_t *panel = lb_panel(w, column / LB_PANEL), *body = panel + LB_LINE_BYTES;
    const size_t lane = column % LB_PANEL, depth = w->depth;
    const lb_format format = w->format;
    if (format == LB_INT4) {
        decode_int4_column(w, panel, lane, out);
        return;
    }
    float unit = lb_half_unit(format) * lb_power_of_two(-((const lb_panel_header *)panel)->log2_scale[lane]);
    if (format == LB_FP16)
        for (size_t k = 0; k < depth; k++)
            out[k] = lb_float_from_half(((const uint16_t *)body)[k * LB_PANEL + lane]) * unit;
    else
        for (size_t k = 0; k < depth; k++)
            out[k] =
                lb_float_from_half(lb_half_from_fp8(format, body[(k / 2 * LB_PANEL + lane) * 2 + k % 2])) *
                unit;
}
