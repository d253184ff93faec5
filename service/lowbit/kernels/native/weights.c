#include "weights.h"

#include "threads.h"

const char *const lb_format_names[] = {"fp16", "e4m3fnuz", "e4m3fn", "e5m2fnuz", "e5m2", "int4", NULL};

bool lb_weights_init(lb_weights *w, lb_format format, int64_t columns, int64_t depth, int64_t group_size) {
    if (columns < 1 || columns > INT32_MAX || depth < 1 || depth > INT32_MAX) return false;
    if (format == LB_INT4 && (group_size < 16 || group_size > 256 || (group_size & (group_size - 1))))
        return false;
    *w = (lb_weights){format, (size_t)columns, (size_t)depth, (size_t)group_size, 0, NULL};
    w->panel_bytes = lb_depth_offset(w, w->depth);
    return true;
}

/* A column has a few bytes in each line of its panel. Collecting a stretch of them first lets their cache
 * misses overlap, and leaves a loop that vectorises. */
enum { STRETCH = 256 };

static void decode_int4_column(const lb_weights *w, const uint8_t *group, size_t lane, float *out) {
    const size_t size = w->group_size;
    for (size_t first = 0; first < w->depth; first += size, group += lb_group_bytes(size)) {
        const uint16_t *ranges = (const uint16_t *)(group + size * LB_PANEL / 2);
        const float scale = lb_float_from_half(ranges[lane]),
                    bias = lb_float_from_half(ranges[LB_PANEL + lane]);
        uint32_t codes[STRETCH / 4];
        for (size_t k = 0; k < size; k += 8) {
            const uint32_t packed = ((const uint32_t *)(group + k / 8 * LB_LINE_BYTES))[lane];
            codes[k / 4] = packed & 0x0f0f0f0f;
            codes[k / 4 + 1] = packed >> 4 & 0x0f0f0f0f;
        }
        for (size_t k = 0, count = lb_min(size, w->depth - first); k < count; k++)
            out[first + k] = (float)((const uint8_t *)codes)[k] * scale + bias;
    }
}

void lb_decode_column(const lb_weights *w, size_t column, float *out) {
    const uint8_t *panel = lb_panel(w, column / LB_PANEL);
    const size_t lane = column % LB_PANEL;
    const lb_format format = w->format;
    if (format == LB_INT4) {
        decode_int4_column(w, panel, lane, out);
        return;
    }
    const float unit =
        lb_half_unit(format) * lb_power_of_two(-((const lb_panel_header *)panel)->log2_scale[lane]);
    const uint16_t *word = (const uint16_t *)(panel + LB_LINE_BYTES) + lane; /* a half, or two fp8 codes */
    for (size_t first = 0; first < w->depth; first += STRETCH) {
        const size_t count = lb_min(STRETCH, w->depth - first);
        uint16_t words[STRETCH], widened[STRETCH];
        for (size_t i = 0; i < (format == LB_FP16 ? count : lb_ceil_div(count, 2)); i++, word += LB_PANEL)
            words[i] = *word;
        _Pragma("GCC unroll 4") for (lb_format each = LB_E4M3FNUZ; each <= LB_E5M2;
                                     each++) if (format == each) for (size_t k = 0; k < count; k++)
            widened[k] = lb_half_from_fp8(each, ((const uint8_t *)words)[k]);
        const uint16_t *halves = format == LB_FP16 ? words : widened;
        for (size_t k = 0; k < count; k++) out[first + k] = lb_float_from_half(halves[k]) * unit;
    }
}
