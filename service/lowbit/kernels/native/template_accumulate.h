/* Runs the tiles over a chunk, first decoding it if enough rows will share that work. */
#pragma once

#include "template_tiles.h"

static void floats_from_fp16(const lb_chunk *chunk, float *out) {
    const uint16_t *halves = (const uint16_t *)chunk->weights;
    for (size_t i = 0, count = chunk->depth * LB_PANEL; i < count; i += LB_PANEL)
        store(out + i, load_halves(halves + i));
}

INLINE void halves_from(lb_format format, const uint8_t *restrict bytes, size_t count,
                        uint16_t *restrict out) {
    for (size_t i = 0; i < count; i += 2 * LB_PANEL)
        _Pragma("GCC unroll 1") for (size_t lane = 0; lane < LB_PANEL; lane++) {
            const uint16_t pair = ((const uint16_t *)(bytes + i))[lane];
            out[i + lane] = lb_half_from_fp8(format, pair & 0xff);
            out[i + LB_PANEL + lane] = lb_half_from_fp8(format, pair >> 8);
        }
}

static void halves_from_fp8(const lb_chunk *chunk, lb_format format, uint16_t *out) {
    UNROLLED for (lb_format each = LB_E4M3FNUZ; each <= LB_E5M2; each++) if (format == each)
        halves_from(each, chunk->weights, chunk->weight_bytes, out);
}

static void int16_from_fp8(const lb_chunk *chunk, uint8_t *out) {
    const uint8_t *bytes = chunk->weights;
    for (size_t i = 0, count = chunk->weight_bytes; i < count; i += 2 * LB_PANEL)
        store_line(out + 2 * i, int16_from_e4m3(bytes + i));
}

/* Each block becomes a byte for each code, then its scales and centres as floats. */
static void codes_from_int4(const lb_chunk *chunk, size_t group_size, uint8_t *out) {
    const size_t block = lb_min(group_size, LB_INT8_BLOCK);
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

static void floats_from_int4(const lb_chunk *chunk, size_t group_size, float *restrict out) {
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (; bytes < end; bytes += LB_LINE_BYTES) {
        const uint16_t *ranges = (const uint16_t *)(bytes + group_size * LB_PANEL / 2);
        const floats scale = load_halves(ranges), bias = load_halves(ranges + LB_PANEL);
        for (size_t k = 0; k < group_size; k += 8, bytes += LB_LINE_BYTES)
            UNROLLED for (int j = 0; j < 8; j++, out += LB_PANEL)
                store(out, fmadd(nibbles_as_floats(load_line(bytes), j % 4 * 8 + j / 4 * 4), scale, bias));
    }
}

/* Up to these row counts, decoding in registers beats decoding into a buffer. */
enum {
    STORED_FP16_ROWS = 3 * TILE_ROWS,
    STORED_FP8_ROWS = TILE_PANELS > 1 ? TILE_ROWS : 2,
    STORED_INT4_ROWS = 4
};

static void accumulate(const lb_weights *w, lb_row_kind kind, const lb_chunk *chunk) {
    tile t = {
        .weights = chunk->weights, .weight_stride_bytes = chunk->panel_bytes, .group_size = w->group_size};
    if (w->format == LB_INT4) t.ranges = chunk->weights + w->group_size * LB_PANEL / 2;
    if (kind == LB_INT8_ROWS && chunk->row_count <= STORED_INT4_ROWS) {
        run_tiles(tiles_of_nibbles, chunk, &t);
        return;
    }
    if (kind == LB_INT16_ROWS && chunk->row_count <= STORED_FP8_ROWS) {
        run_tiles(tiles_of_e4m3, chunk, &t);
        return;
    }
    if (w->format == LB_FP16 && chunk->row_count <= STORED_FP16_ROWS) {
        run_tiles(tiles_of_halves, chunk, &t);
        return;
    }

    _Alignas(64) float buffer[TILE_PANELS][LB_CHUNK_DEPTH * LB_PANEL];
    t.weights = (const uint8_t *)buffer;
    t.weight_stride_bytes = sizeof buffer[0];
    lb_chunk panel = *chunk;
    for (size_t p = 0; p < chunk->panels; p++, panel.weights += chunk->panel_bytes) {
        if (kind == LB_INT8_ROWS)
            codes_from_int4(&panel, w->group_size, (uint8_t *)buffer[p]);
        else if (kind == LB_INT16_ROWS)
            int16_from_fp8(&panel, (uint8_t *)buffer[p]);
        else if (w->format == LB_INT4)
            floats_from_int4(&panel, w->group_size, buffer[p]);
        else if (w->format == LB_FP16)
            floats_from_fp16(&panel, buffer[p]);
        else
            halves_from_fp8(&panel, w->format, (uint16_t *)buffer[p]);
    }
    if (kind == LB_INT8_ROWS)
        run_tiles(tiles_of_codes, chunk, &t);
    else if (kind == LB_INT16_ROWS)
        run_tiles(tiles_of_int16, chunk, &t);
    else if (w->format == LB_INT4 || w->format == LB_FP16)
        run_tiles(tiles_of_floats, chunk, &t);
    else
        run_tiles(tiles_of_halves, chunk, &t);
}
