/* Each format's decoders, and the choice between decoding a chunk in registers and into a buffer. */
#pragma once

#include "simd/tiles.h"

static void floats_from_fp32(const lb_weights *w, const lb_chunk *chunk, void *out) {
    (void)w;
    memcpy(out, chunk->weights, chunk->weight_bytes);
}

static void floats_from_fp16(const lb_weights *w, const lb_chunk *chunk, void *out) {
    (void)w;
    const uint16_t *halves = (const uint16_t *)chunk->weights;
    for (size_t i = 0, count = chunk->depth * LB_PANEL; i < count; i += LB_PANEL)
        store((float *)out + i, load_halves(halves + i));
}

static void int16_from_fp16(const lb_weights *w, const lb_chunk *chunk, void *out) {
    (void)w;
    const floats shifters = fp16_shifters(chunk->scales);
    const uint8_t *bytes = chunk->weights;
    const size_t count = chunk->weight_bytes;
    for (size_t i = 0; i < count; i += LB_LINE_BYTES)
        store_line((uint8_t *)out + i, int16_from_halves(bytes + i, shifters));
    /* The tile goes four depths at a time. */
    if (count % (2 * LB_LINE_BYTES)) store_line((uint8_t *)out + count, splat_int32(0));
}

INLINE void halves_from(lb_format_id format, const uint8_t *restrict bytes, size_t count,
                        uint16_t *restrict out) {
    for (size_t i = 0; i < count; i += 2 * LB_PANEL)
        _Pragma("GCC unroll 1") for (size_t lane = 0; lane < LB_PANEL; lane++) {
            const uint16_t pair = ((const uint16_t *)(bytes + i))[lane];
            out[i + lane] = lb_half_from_fp8(format, pair & 0xff);
            out[i + LB_PANEL + lane] = lb_half_from_fp8(format, pair >> 8);
        }
}

static void halves_from_fp8(const lb_weights *w, const lb_chunk *chunk, void *out) {
    UNROLLED for (lb_format_id id = LB_E4M3FNUZ; id <= LB_E5M2; id++) if (w->format == &lb_formats[id])
        halves_from(id, chunk->weights, chunk->weight_bytes, out);
}

static void int16_from_fp8(const lb_weights *w, const lb_chunk *chunk, void *out) {
    (void)w;
    const uint8_t *bytes = chunk->weights;
    for (size_t i = 0, count = chunk->weight_bytes; i < count; i += 2 * LB_PANEL)
        store_line((uint8_t *)out + 2 * i, int16_from_e4m3(bytes + i));
}

/* Each block becomes a byte for each code, then its scales and centres as floats. */
static void codes_from_int4(const lb_weights *w, const lb_chunk *chunk, void *buffer) {
    uint8_t *out = buffer;
    const size_t group_size = w->group_size, block = lb_min(group_size, LB_INT8_BLOCK);
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (; bytes < end; bytes += LB_LINE_BYTES)
        for (const uint8_t *ranges = bytes + group_size * LB_PANEL / 2; bytes < ranges;
             out += 2 * LB_LINE_BYTES) {
            for (size_t k = 0; k < block; k += 8, bytes += LB_LINE_BYTES, out += 2 * LB_LINE_BYTES) {
                line packed = load_line(bytes);
                store_line(out, low_nibbles(packed));
                store_line(out + LB_LINE_BYTES, high_nibbles(packed));
            }
            store((float *)out, group_scale(ranges));
            store((float *)out + LB_PANEL, group_centre(ranges));
        }
}

static void floats_from_int4(const lb_weights *w, const lb_chunk *chunk, void *buffer) {
    float *restrict out = buffer;
    const size_t group_size = w->group_size;
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (; bytes < end; bytes += LB_LINE_BYTES) {
        const uint16_t *ranges = (const uint16_t *)(bytes + group_size * LB_PANEL / 2);
        const floats scale = load_halves(ranges), bias = load_halves(ranges + LB_PANEL);
        for (size_t k = 0; k < group_size; k += 8, bytes += LB_LINE_BYTES)
            UNROLLED for (int j = 0; j < 8; j++, out += LB_PANEL)
                store(out, fmadd(nibbles_as_floats(load_line(bytes), j % 4 * 8 + j / 4 * 4), scale, bias));
    }
}

static void floats_from_int8(const lb_weights *w, const lb_chunk *chunk, void *buffer) {
    float *restrict out = buffer;
    const size_t group_bytes = w->format->scale_depth * LB_PANEL;
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (const uint16_t *scales = (const uint16_t *)chunk->scales; bytes < end; scales += LB_PANEL) {
        const floats scale = load_halves(scales);
        for (const uint8_t *stop = bytes + lb_min(group_bytes, (size_t)(end - bytes)); bytes < stop;
             bytes += LB_LINE_BYTES)
            UNROLLED for (int j = 0; j < 4; j++, out += LB_PANEL)
                store(out, mul(codes_as_floats(load_line(bytes), 8 * j), scale));
    }
}

/* How one format meets one kind of rows. Up to `few_rows`, tiles decode the stored weights in registers.
 * More rows share the work: `decode` writes each panel of the chunk to a buffer, which other tiles read. */
typedef struct {
    size_t few_rows;
    const tile_table *stored_tiles;
    void (*decode)(const lb_weights *, const lb_chunk *, void *out);
    const tile_table *decoded_tiles;
} decoder;

#define FP8_AS_FLOATS \
    { 0, NULL, halves_from_fp8, &tiles_of_halves }
#define E4M3_AS_INTEGERS \
    { TILE_PANELS > 1 ? TILE_ROWS : 2, &tiles_of_e4m3, int16_from_fp8, &tiles_of_int16 }

/* For float rows, then for the format's integer rows. */
static const decoder decoders[LB_FORMAT_COUNT][2] = {
    [LB_FP16] = {{3 * TILE_ROWS, &tiles_of_halves, floats_from_fp16, &tiles_of_floats},
                 {FEW_FP16_ROWS, &tiles_of_halves_as_int16, int16_from_fp16, &tiles_of_int16}},
    [LB_FP32] = {{SIZE_MAX, &tiles_of_floats, floats_from_fp32, &tiles_of_floats}},
    [LB_E4M3FNUZ] = {FP8_AS_FLOATS, E4M3_AS_INTEGERS},
    [LB_E4M3FN] = {FP8_AS_FLOATS, E4M3_AS_INTEGERS},
    [LB_E5M2FNUZ] = {FP8_AS_FLOATS},
    [LB_E5M2] = {FP8_AS_FLOATS},
    [LB_INT4] = {{0, NULL, floats_from_int4, &tiles_of_floats},
                 {4, &tiles_of_int4_nibbles, codes_from_int4, &tiles_of_int4_bytes}},
    [LB_INT8] = {{0, NULL, floats_from_int8, &tiles_of_floats}, {SIZE_MAX, &tiles_of_int8, NULL, NULL}},
};

static void accumulate(const lb_weights *w, lb_row_kind kind, const lb_chunk *chunk) {
    const decoder *d = &decoders[w->format - lb_formats][kind != LB_FLOAT_ROWS];
    const bool in_registers = chunk->row_count <= d->few_rows;
    tile t = {
        .weights = chunk->weights, .weight_stride_bytes = chunk->panel_bytes, .group_size = w->group_size};
    _Alignas(64) float buffer[TILE_PANELS][LB_CHUNK_DEPTH * LB_PANEL];
    if (!in_registers) {
        t.weights = (const uint8_t *)buffer;
        t.weight_stride_bytes = sizeof buffer[0];
        lb_chunk panel = *chunk;
        for (size_t p = 0; p < chunk->panels;
             p++, panel.weights += chunk->panel_bytes, panel.scales += chunk->panel_bytes)
            d->decode(w, &panel, buffer[p]);
    }
    run_tiles(in_registers ? *d->stored_tiles : *d->decoded_tiles, chunk, &t);
}

static void decode_panel(const lb_weights *w, const lb_chunk *chunk, float *out) {
    const decoder *d = &decoders[w->format - lb_formats][0];
    uint16_t halves[LB_CHUNK_DEPTH * LB_PANEL];
    const bool gives_halves = d->decoded_tiles == &tiles_of_halves;
    d->decode(w, chunk, gives_halves ? (void *)halves : out);
    if (gives_halves)
        floats_from_fp16(w, &(lb_chunk){.weights = (const uint8_t *)halves, .depth = chunk->depth}, out);
}
