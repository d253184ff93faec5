#include "formats.h"

/* A column has a few bytes in each line of its panel. Collecting a stretch of them first lets their cache
 * misses overlap, and leaves a loop that vectorises. */
enum { STRETCH = 256 };

static void decode_int4(const lb_weights *w, const uint8_t *group, size_t lane, float *out) {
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

static void decode_int8(const lb_weights *w, const uint8_t *panel, size_t lane, float *out) {
    const uint32_t *word = (const uint32_t *)(panel + w->header_bytes) + lane;
    const uint16_t *half = (const uint16_t *)(panel + lb_scales_offset(w, 0)) + lane;
    for (size_t first = 0; first < w->depth; first += LB_INT8_BLOCK, half += LB_PANEL) {
        const size_t count = lb_min(LB_INT8_BLOCK, w->depth - first);
        const float scale = lb_float_from_half(*half);
        uint32_t codes[LB_INT8_BLOCK / 4];
        for (size_t i = 0; i < lb_ceil_div(count, 4); i++, word += LB_PANEL) codes[i] = *word;
        for (size_t k = 0; k < count; k++)
            out[first + k] = (float)(((const uint8_t *)codes)[k] - 128) * scale;
    }
}

INLINE void decode_floats(lb_format_id id, const lb_weights *w, const uint8_t *panel, size_t lane,
                          float *out) {
    const float unit =
        w->format->float_unit * lb_power_of_two(-((const lb_panel_header *)panel)->log2_scale[lane]);
    const uint16_t *word = (const uint16_t *)(panel + LB_LINE_BYTES) + lane; /* a half, or two fp8 codes */
    for (size_t first = 0; first < w->depth; first += STRETCH) {
        const size_t count = lb_min(STRETCH, w->depth - first);
        uint16_t words[STRETCH];
        for (size_t i = 0; i < (id == LB_FP16 ? count : lb_ceil_div(count, 2)); i++, word += LB_PANEL)
            words[i] = *word;
        for (size_t k = 0; k < count; k++) {
            const uint16_t half =
                id == LB_FP16 ? words[k] : lb_half_from_fp8(id, ((const uint8_t *)words)[k]);
            out[first + k] = lb_float_from_half(half) * unit;
        }
    }
}

/* A copy for each format, whose loops then have no branches. */
static void decode_float(const lb_weights *w, const uint8_t *panel, size_t lane, float *out) {
    UNROLLED for (lb_format_id id = LB_FP16; id <= LB_E5M2; id++) if (w->format == &lb_formats[id])
        decode_floats(id, w, panel, lane, out);
}

static void decode_fp32(const lb_weights *w, const uint8_t *panel, size_t lane, float *out) {
    for (size_t k = 0; k < w->depth; k++)
        out[k] = ((const float *)(panel + w->header_bytes))[k * LB_PANEL + lane];
}

#define FP8 .line_depth = 4, .depth_step = 4, .decode_column = decode_float

const lb_format lb_formats[LB_FORMAT_COUNT] = {
    [LB_FP16] = {"fp16", .line_depth = 2, .depth_step = 2, .decode_column = decode_float, .float_unit = 1.0f,
                 .fastest_rows = LB_BOUNDED_INT16_ROWS, .integer_unit = 0x1p-26f,
                 .integers_on_request = true},
    [LB_FP32] = {"fp32", .line_depth = 1, .depth_step = 1, .decode_column = decode_fp32, .float_unit = 1.0f},
    [LB_E4M3FNUZ] = {"e4m3fnuz", FP8, .float_unit = 128.0f, .fastest_rows = LB_INT16_ROWS,
                     .integer_unit = 0x1p-4f, .fp8 = {3, 0x1p-7f, 240.0f, false}},
    [LB_E4M3FN] = {"e4m3fn", FP8, .float_unit = 256.0f, .fastest_rows = LB_INT16_ROWS,
                   .integer_unit = 0x1p-3f, .fp8 = {3, 0x1p-6f, 448.0f, false}},
    [LB_E5M2FNUZ] = {"e5m2fnuz", FP8, .float_unit = 1.0f, .fp8 = {2, 0x1p-15f, 57344.0f, false}},
    [LB_E5M2] = {"e5m2", FP8, .float_unit = 1.0f, .fp8 = {2, 0x1p-14f, 57344.0f, true}},
    [LB_INT4] = {"int4", .decode_column = decode_int4, .float_unit = 1.0f, .fastest_rows = LB_INT8_ROWS,
                 .integer_unit = 1.0f},
    [LB_INT8] = {"int8", .line_depth = 4, .depth_step = 8, .scale_depth = LB_INT8_BLOCK,
                 .decode_column = decode_int8, .float_unit = 1.0f, .fastest_rows = LB_BOUNDED_INT8_ROWS,
                 .integer_unit = 1.0f},
};

const lb_format *lb_find_format(const char *name) {
    for (size_t id = 0; id < LB_FORMAT_COUNT; id++)
        if (!strcmp(name, lb_formats[id].name)) return &lb_formats[id];
    return NULL;
}

bool lb_weights_init(lb_weights *w, const lb_format *format, int64_t columns, int64_t depth,
                     int64_t group_size) {
    if (columns < 1 || columns > INT32_MAX || depth < 1 || depth > INT32_MAX) return false;
    if (lb_is_grouped(format) && (group_size < 16 || group_size > 256 || (group_size & (group_size - 1))))
        return false;
    *w = (lb_weights){format, (size_t)columns, (size_t)depth, (size_t)group_size, LB_LINE_BYTES, 0, NULL};
    if (format->scale_depth)
        w->header_bytes =
            lb_round_up(lb_scales_offset(w, lb_round_up(w->depth, format->scale_depth)), LB_LINE_BYTES);
    w->panel_bytes = lb_depth_offset(w, w->depth);
    return true;
}

void lb_column_factors(const lb_weights *w, size_t panel, lb_row_kind kind, float *out) {
    const lb_panel_header *header = lb_header(w, panel);
    const float unit = kind == LB_FLOAT_ROWS ? w->format->float_unit : w->format->integer_unit;
    for (size_t lane = 0; lane < LB_PANEL; lane++) out[lane] = unit;
    if (lb_is_grouped(w->format)) return;
    for (size_t lane = 0; lane < LB_PANEL; lane++) out[lane] *= lb_power_of_two(-header->log2_scale[lane]);
    if (kind == LB_FLOAT_ROWS || !w->format->integers_on_request) return;
    for (size_t lane = 0; lane < LB_PANEL; lane++) out[lane] *= lb_power_of_two(header->peak_exponent[lane]);
}
