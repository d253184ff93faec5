/* The inner loops: a tile of up to TILE_ROWS rows times one chunk of a panel.
 *
 * A tile reads its weights `stored`, decoding them in registers, or from a buffer into which the chunk was
 * decoded once for all its tiles. Either way it adds the same terms in the same order. */
#pragma once

typedef enum { FLOAT_TILE, INT16_TILE, INT8_TILE } tile_kind;

typedef struct {
    const uint8_t *weights;
    const uint8_t *ranges; /* int4: the first group's scales and biases */
    size_t group_size, depth, row_offset_bytes;
    const uint8_t *const *rows;
    float *sums;
    /* Each tile prefetches its share of the next chunk, so memory is busy all the while. */
    uintptr_t ahead;
    size_t ahead_step_bytes;
} tile;

INLINE void prefetch(uintptr_t *ahead, size_t step_bytes) {
    __builtin_prefetch((const void *)*ahead);
    *ahead += step_bytes;
}

INLINE void float_step(int rows, bool stored, const uint8_t *weights, const float *const *x, size_t k,
                       floats *sums) {
    floats w = stored ? load_halves((const uint16_t *)weights + k * LB_PANEL)
                      : load((const float *)weights + k * LB_PANEL);
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = fmadd(splat(x[r][k]), w, sums[r]);
}

INLINE void float_tile(int rows, bool stored, tile *t) {
    const float *x[TILE_ROWS];
    floats sums[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        x[r] = (const float *)(t->rows[r] + t->row_offset_bytes);
        sums[r] = load(t->sums + r * LB_PANEL);
    }
    uintptr_t ahead = t->ahead;
    size_t k = 0;
    for (; k + 2 <= t->depth; k += 2) {
        prefetch(&ahead, t->ahead_step_bytes);
        float_step(rows, stored, t->weights, x, k, sums);
        float_step(rows, stored, t->weights, x, k + 1, sums);
    }
    if (k < t->depth) float_step(rows, stored, t->weights, x, k, sums);
    t->ahead = ahead;
    UNROLLED for (int r = 0; r < rows; r++) store(t->sums + r * LB_PANEL, sums[r]);
}

/* 256 products of a 13-bit weight and a 12-bit activation fit an int32. */
INLINE void int16_tile(int rows, bool stored, tile *t) {
    const uint8_t *x[TILE_ROWS];
    dot2 sums[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        x[r] = t->rows[r] + t->row_offset_bytes;
        sums[r] = dot2_begin();
    }
    uintptr_t ahead = t->ahead;
    for (size_t at = 0; at < t->depth * 2; at += 8) {
        prefetch(&ahead, t->ahead_step_bytes);
        UNROLLED for (size_t i = at; i < at + 8; i += 4) {
            line w = stored ? int16_from_e4m3(t->weights + i * 8) : load_line(t->weights + i * 16);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] = dot2_add(sums[r], w, load_int32(x[r] + i));
        }
    }
    t->ahead = ahead;
    const size_t tail_at = lb_ceil_div(t->depth, 16) * 32;
    UNROLLED for (int r = 0; r < rows; r++) {
        float *out = t->sums + r * LB_PANEL;
        store(out,
              fmadd(dot2_end(sums[r]), splat(((const lb_block_tail *)(x[r] + tail_at))->step), load(out)));
    }
}

/* sum(x * (code * scale + bias)) = scale * sum(x * (code - 8)) + (bias + 8 * scale) * sum(x), with the
 * rounded x in both terms, so that their rounding errors cancel. */
INLINE void int8_tile(int rows, bool stored, tile *t) {
    const size_t group_size = t->group_size, block = lb_min(group_size, LB_INT8_BLOCK);
    const uint8_t *x[TILE_ROWS], *weights = t->weights, *ranges = t->ranges;
    UNROLLED for (int r = 0; r < rows; r++) x[r] = t->rows[r];
    uintptr_t ahead = t->ahead;
    for (size_t k = 0, at = t->row_offset_bytes; k < t->depth; at += sizeof(lb_block_tail)) {
        const size_t tail_at = at + block;
        dot4 sums[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) sums[r] =
            dot4_begin(((const lb_block_tail *)(x[r] + tail_at))->seed);
        do {
            prefetch(&ahead, t->ahead_step_bytes);
            line w = stored ? low_nibbles(load_line(weights)) : load_line(weights);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] = dot4_add(sums[r], w, load_int32(x[r] + at));
            w = stored ? high_nibbles(load_line(weights)) : load_line(weights + LB_LINE_BYTES);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] = dot4_add(sums[r], w, load_int32(x[r] + at + 4));
            weights += stored ? LB_LINE_BYTES : 2 * LB_LINE_BYTES;
        } while ((at += 8) < tail_at);

        __asm__ volatile("" ::: "memory"); /* or GCC keeps a second copy of the float sums on the stack */
        const floats scale = load_halves((const uint16_t *)ranges);
        const floats centre = fmadd(scale, splat(8.0f), load_halves((const uint16_t *)ranges + LB_PANEL));
        UNROLLED for (int r = 0; r < rows; r++) {
            const lb_block_tail *tail = (const lb_block_tail *)(x[r] + tail_at);
            float *out = t->sums + r * LB_PANEL;
            floats sum = fmadd(centre, splat(tail->sum), load(out));
            store(out, fmadd(mul(dot4_end(sums[r]), splat(tail->step)), scale, sum));
        }
        k += block;
        if (!(k & (group_size - 1))) {
            prefetch(&ahead, t->ahead_step_bytes);
            ranges += lb_group_bytes(group_size);
            if (stored) weights += LB_LINE_BYTES;
        }
    }
    t->ahead = ahead;
}

INLINE void one_tile(tile_kind kind, int rows, bool stored, tile *t) {
    if (kind == FLOAT_TILE) float_tile(rows, stored, t);
    if (kind == INT16_TILE) int16_tile(rows, stored, t);
    if (kind == INT8_TILE) int8_tile(rows, stored, t);
}

/* Splits the rows evenly among as few tiles as will hold them. */
INLINE void all_tiles(tile_kind kind, bool stored, const lb_chunk *chunk, tile t) {
    const size_t tiles = lb_ceil_div(chunk->row_count, TILE_ROWS);
    const size_t least = chunk->row_count / tiles, larger = chunk->row_count % tiles;
    t.depth = chunk->depth;
    t.rows = chunk->rows;
    t.row_offset_bytes = chunk->row_offset_bytes;
    t.sums = chunk->sums;
    t.ahead = (uintptr_t)chunk->next_weights;
    t.ahead_step_bytes = lb_ceil_div(LB_LINE_BYTES, tiles);
    for (size_t index = 0; index < tiles; index++) {
        const size_t rows = least + (index < larger);
        /* Unrolled, this gives each row count its own copy of the tile, with the sums in registers. */
        UNROLLED for (int count = 1; count <= TILE_ROWS; count++) if (rows == (size_t)count)
            one_tile(kind, count, stored, &t);
        t.rows += rows;
        t.sums += rows * LB_PANEL;
    }
}

#define TILES(name, kind, stored)                                               \
    __attribute__((noinline)) static void name(const lb_chunk *chunk, tile t) { \
        all_tiles(kind, stored, chunk, t);                                      \
    }
TILES(tiles_of_halves, FLOAT_TILE, true)
TILES(tiles_of_floats, FLOAT_TILE, false)
TILES(tiles_of_e4m3, INT16_TILE, true)
TILES(tiles_of_int16, INT16_TILE, false)
TILES(tiles_of_nibbles, INT8_TILE, true)
TILES(tiles_of_codes, INT8_TILE, false)

#include "template_decode.h"

/* Up to these row counts, decoding in registers beats decoding into a buffer. */
enum { STORED_FP16_ROWS = 3 * TILE_ROWS, STORED_FP8_ROWS = 2, STORED_INT4_ROWS = 4 };

static void accumulate(const lb_weights *w, lb_row_kind kind, const lb_chunk *chunk) {
    _Alignas(64) union {
        float floats[LB_CHUNK_DEPTH * LB_PANEL];
        uint16_t halves[LB_CHUNK_DEPTH * LB_PANEL];
        uint8_t bytes[LB_CHUNK_DEPTH * LB_PANEL * 2];
    } buffer;
    tile stored = {.weights = chunk->weights, .group_size = w->group_size};
    if (w->format == LB_INT4) stored.ranges = chunk->weights + w->group_size * LB_PANEL / 2;
    tile decoded = stored;
    decoded.weights = buffer.bytes;

    if (kind == LB_INT8_ROWS && chunk->row_count <= STORED_INT4_ROWS) {
        tiles_of_nibbles(chunk, stored);
    } else if (kind == LB_INT8_ROWS) {
        codes_from_int4(chunk, w->group_size, buffer.bytes);
        tiles_of_codes(chunk, decoded);
    } else if (kind == LB_INT16_ROWS && chunk->row_count <= STORED_FP8_ROWS) {
        tiles_of_e4m3(chunk, stored);
    } else if (kind == LB_INT16_ROWS) {
        int16_from_fp8(chunk, buffer.bytes);
        tiles_of_int16(chunk, decoded);
    } else if (w->format == LB_INT4) {
        floats_from_int4(chunk, w->group_size, buffer.floats);
        tiles_of_floats(chunk, decoded);
    } else if (w->format != LB_FP16) {
        halves_from_fp8(chunk, w->format, buffer.halves);
        tiles_of_halves(chunk, decoded);
    } else if (chunk->row_count <= STORED_FP16_ROWS) {
        tiles_of_halves(chunk, stored);
    } else {
        floats_from_fp16(chunk, buffer.floats);
        tiles_of_floats(chunk, decoded);
    }
}
