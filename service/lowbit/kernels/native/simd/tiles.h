/* The inner loops: a tile of up to TILE_ROWS rows times one chunk of up to TILE_PANELS panels.
 *
 * A tile reads its weights as they are stored, decoding them in registers, or from a buffer into which the
 * chunk was decoded once for all its tiles. Whatever its shape and source, it adds the same terms in the same
 * order. */
#pragma once

/* What a tile reads: the float tile's two sources, the int16 tile's three, and the int8 tile's three. */
typedef enum { FLOATS, HALVES, INT16S, HALVES_AS_INT16, E4M3, INT4_BYTES, INT4_NIBBLES, INT8_CODES } source;

/* Constants in each copy of a tile, so that its loops unroll and its sums stay in registers. */
typedef struct {
    size_t rows, panels;
    source source;
} shape;

#define EACH_ROW UNROLLED for (size_t r = 0; r < s.rows; r++)
#define EACH_PANEL UNROLLED for (size_t p = 0; p < s.panels; p++)
/* Keeps GCC from seeing how a value was made. It would work out every address early, and then spill them. */
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

typedef struct {
    const uint8_t *weights;
    size_t weight_stride_bytes; /* from one panel to the next, in `weights` */
    const uint8_t *scales;
    size_t panel_bytes, group_size, depth, row_offset_bytes;
    const uint8_t *const *rows;
    float *sums;
    const float *earlier;              /* what this chunk adds to: the sums, or zeros */
    size_t sum_stride, earlier_stride; /* from one row to the next */
    /* Each tile prefetches its share of the next chunk, so memory is busy all the while. */
    uintptr_t ahead;
    size_t ahead_step_bytes; /* from the last panel back to the first, and a little further on */
} tile;

/* Wide tiles have much to prefetch, so only the first few of a chunk do it. */
enum { PREFETCHING_TILES = TILE_PANELS > 1 ? 8 : LB_LINE_BYTES };

INLINE void prefetch(shape s, const tile *t, uintptr_t *ahead) {
    if (TILE_PANELS > 1 && !*ahead) return;
    EACH_PANEL {
        /* Several panels would push the current chunk out of the L1 cache, so they stop at L2. */
        __builtin_prefetch((const void *)*ahead, 0, TILE_PANELS > 1 ? 2 : 3);
        *ahead += p + 1 < s.panels ? t->panel_bytes : t->ahead_step_bytes;
        if (s.panels > 1) OPAQUE(*ahead);
    }
}

INLINE void float_step(shape s, const tile *t, const float *const *x, size_t k, floats sums[][TILE_PANELS]) {
    floats w[TILE_PANELS];
    EACH_PANEL {
        const uint8_t *panel = t->weights + p * t->weight_stride_bytes;
        w[p] = s.source == HALVES ? load_halves((const uint16_t *)panel + k * LB_PANEL)
                                  : load((const float *)panel + k * LB_PANEL);
    }
    EACH_ROW EACH_PANEL sums[r][p] = fmadd(splat(x[r][k]), w[p], sums[r][p]);
}

INLINE void float_tile(shape s, tile *t) {
    const float *x[TILE_ROWS];
    floats sums[TILE_ROWS][TILE_PANELS];
    EACH_ROW {
        x[r] = (const float *)(t->rows[r] + t->row_offset_bytes);
        EACH_PANEL sums[r][p] = load(t->earlier + r * t->earlier_stride + p * LB_PANEL);
    }
    uintptr_t ahead = t->ahead;
    size_t k = 0;
    for (; k + 2 <= t->depth; k += 2) {
        prefetch(s, t, &ahead);
        float_step(s, t, x, k, sums);
        if (s.panels > 1) __asm__ volatile("" ::: "memory"); /* or GCC overlaps the steps, and spills */
        float_step(s, t, x, k + 1, sums);
    }
    if (k < t->depth) float_step(s, t, x, k, sums);
    t->ahead = ahead;
    float *const out = t->sums;
    const size_t stride = t->sum_stride;
    EACH_ROW EACH_PANEL store(out + r * stride + p * LB_PANEL, sums[r][p]);
}

/* fp16 columns become integers of 13 bits, in steps of 2^(peak_exponent - 26). Adding SHIFTER steps leaves
 * such an integer in a float's low bits. */
INLINE floats fp16_shifters(const uint8_t *header) {
    float shifters[LB_PANEL];
    for (size_t lane = 0; lane < LB_PANEL; lane++)
        shifters[lane] = SHIFTER * lb_formats[LB_FP16].integer_unit *
                         lb_power_of_two(((const lb_panel_header *)header)->peak_exponent[lane]);
    return load(shifters);
}

INLINE line int16_from_halves(const uint8_t *p, floats shifters) {
    const uint16_t *halves = (const uint16_t *)p;
    return int16_pairs(add(load_halves(halves), shifters), add(load_halves(halves + LB_PANEL), shifters));
}

/* Two depths, which start `at` bytes into each row. */
INLINE void int16_step(shape s, const tile *t, const uint8_t *const *x, size_t at, const floats *shifters,
                       line sums[][TILE_PANELS]) {
    line w[TILE_PANELS];
    EACH_PANEL {
        const uint8_t *panel = t->weights + p * t->weight_stride_bytes;
        w[p] = s.source == E4M3              ? int16_from_e4m3(panel + at * 8)
               : s.source == HALVES_AS_INT16 ? int16_from_halves(panel + at * 16, shifters[p])
                                             : load_line(panel + at * 16);
    }
    EACH_ROW {
        const ints pair = broadcast(x[r] + at);
        EACH_PANEL dot2_add(&sums[r][p], w[p], pair);
    }
}

/* Rows are rounded so that a chunk's products with 13-bit weights fit an int32. */
INLINE void int16_tile(shape s, tile *t) {
    const uint8_t *x[TILE_ROWS];
    line sums[TILE_ROWS][TILE_PANELS];
    floats shifters[TILE_PANELS] = {0};
    if (s.source == HALVES_AS_INT16) EACH_PANEL shifters[p] = fp16_shifters(t->scales + p * t->panel_bytes);
    EACH_ROW {
        x[r] = t->rows[r] + t->row_offset_bytes;
        EACH_PANEL sums[r][p] = splat_int32(0);
    }
    uintptr_t ahead = t->ahead;
    /* Stored halves are padded to two depths, and the other sources to four. */
    const size_t step = s.source == HALVES_AS_INT16 ? 4 : 8;
    for (size_t at = 0; at < t->depth * 2; at += step) {
        prefetch(s, t, &ahead);
        int16_step(s, t, x, at, shifters, sums);
        if (step == 8) int16_step(s, t, x, at + 4, shifters, sums);
    }
    t->ahead = ahead;
    float *out = t->sums;
    const float *earlier = t->earlier;
    const size_t tail_at = 2 * lb_round_up(t->depth, LB_PANEL), earlier_stride = t->earlier_stride;
    EACH_ROW {
        const floats size = splat(((const lb_block_tail *)(x[r] + tail_at))->step);
        EACH_PANEL store(out + r * LB_SUM_STRIDE + p * LB_PANEL,
                         fmadd(to_floats(sums[r][p]), size, load(earlier + p * LB_PANEL)));
        earlier += earlier_stride;
    }
}

INLINE floats group_scale(const uint8_t *scales) { return load_halves((const uint16_t *)scales); }
INLINE floats group_centre(const uint8_t *scales) {
    return fmadd(group_scale(scales), splat(8.0f), load_halves((const uint16_t *)scales + LB_PANEL));
}

/* The first or the second four of eight depths. */
INLINE void int8_step(shape s, const tile *t, const uint8_t *weights, bool second, const uint8_t *const *x,
                      size_t at, line sums[][TILE_PANELS]) {
    const bool nibbles = s.source == INT4_NIBBLES;
    line w[TILE_PANELS];
    EACH_PANEL {
        const line codes =
            load_line(weights + p * t->weight_stride_bytes + (second && !nibbles) * LB_LINE_BYTES);
        w[p] = s.source == INT8_CODES ? remove_code_offset(codes)
               : !nibbles             ? codes
               : second               ? high_nibbles(codes)
                                      : low_nibbles(codes);
    }
    EACH_ROW {
        const ints four = broadcast(x[r] + at);
        EACH_PANEL dot4_add(&sums[r][p], w[p], four);
    }
}

/* Where the int8 tile has got to. */
typedef struct {
    const uint8_t *x[TILE_ROWS], *weights, *scales;
    const float *earlier;
    size_t earlier_stride;
    uintptr_t ahead;
} int8_cursor;

/* Eight depths, which start `at` bytes into the block. */
INLINE void int8_steps(shape s, const tile *t, int8_cursor *c, size_t at, line sums[][TILE_PANELS]) {
    const uint8_t *weights = c->weights + at * (s.source == INT4_NIBBLES ? LB_PANEL / 2 : LB_PANEL);
    prefetch(s, t, &c->ahead);
    int8_step(s, t, weights, false, c->x, at, sums);
    if (s.source == INT8_CODES) prefetch(s, t, &c->ahead);
    int8_step(s, t, weights, true, c->x, at + 4, sums);
}

/* Adds one block of `count` depths to the float sums. `is_whole` unrolls it.
 *
 * For int4, sum(x * (code * scale + bias)) = scale * sum(x * (code - 8)) + (bias + 8 * scale) * sum(x), with
 * the rounded x in both terms, so that their rounding errors cancel. int8 has only the first term. */
INLINE void int8_block(shape s, const tile *t, int8_cursor *c, size_t count, bool is_whole) {
    const bool is_int8 = s.source == INT8_CODES, is_decoded = s.source == INT4_BYTES;
    size_t tail_at = lb_round_up(count, LB_PANEL);
    line sums[TILE_ROWS][TILE_PANELS];
    EACH_ROW EACH_PANEL sums[r][p] = dot4_begin(c->x[r] + tail_at + offsetof(lb_block_tail, seed));
    if (is_whole) {
        UNROLLED for (size_t at = 0; at < LB_INT8_BLOCK; at += 8) int8_steps(s, t, c, at, sums);
    } else {
        for (size_t at = 0; at < count; at += 8) int8_steps(s, t, c, at, sums);
        OPAQUE(tail_at);
    }
    c->weights += count * (s.source == INT4_NIBBLES ? LB_PANEL / 2 : LB_PANEL);

    __asm__ volatile("" ::: "memory"); /* or GCC keeps a second copy of the float sums on the stack */
    floats scales[TILE_PANELS], centres[TILE_PANELS];
    EACH_PANEL {
        const float *decoded = (const float *)(c->weights + p * t->weight_stride_bytes);
        const uint8_t *halves = c->scales + p * t->panel_bytes;
        scales[p] = is_decoded ? load(decoded) : group_scale(halves);
        centres[p] = is_int8 ? splat(0.0f) : is_decoded ? load(decoded + LB_PANEL) : group_centre(halves);
    }
    float *const out = t->sums;
    EACH_ROW {
        const lb_block_tail *tail = (const lb_block_tail *)(c->x[r] + tail_at);
        const floats step = splat(tail->step), total = splat(tail->sum);
        EACH_PANEL {
            floats sum = load(c->earlier + p * LB_PANEL);
            if (!is_int8) sum = fmadd(centres[p], total, sum);
            store(out + r * LB_SUM_STRIDE + p * LB_PANEL,
                  fmadd(mul(dot4_end(sums[r][p]), step), scales[p], sum));
        }
        c->earlier += c->earlier_stride;
        c->x[r] = (const uint8_t *)(tail + 1);
        OPAQUE(c->x[r]);
    }
    c->earlier = out;
    c->earlier_stride = LB_SUM_STRIDE;
    if (is_decoded) c->weights += 2 * LB_LINE_BYTES;
}

INLINE void int8_blocks(shape s, tile *t, bool are_whole) {
    const bool is_int8 = s.source == INT8_CODES;
    const size_t group_size = is_int8 ? LB_INT8_BLOCK : t->group_size;
    int8_cursor c = {.weights = t->weights,
                     .scales = t->scales,
                     .earlier = t->earlier,
                     .earlier_stride = t->earlier_stride,
                     .ahead = t->ahead};
    EACH_ROW c.x[r] = t->rows[r] + t->row_offset_bytes;
    for (size_t k = 0; k < t->depth;) {
        const size_t count =
            are_whole ? LB_INT8_BLOCK : lb_min(is_int8 ? t->depth - k : group_size, LB_INT8_BLOCK);
        int8_block(s, t, &c, count, are_whole);
        k += count;
        if (is_int8) {
            c.scales += LB_PANEL * sizeof(uint16_t);
        } else if (!(k & (group_size - 1))) {
            prefetch(s, t, &c.ahead);
            c.scales += lb_group_bytes(group_size);
            if (s.source == INT4_NIBBLES) c.weights += LB_LINE_BYTES;
        }
    }
    t->ahead = c.ahead;
}

/* The largest tiles do nearly all the work, and are worth a second copy for chunks of whole blocks. */
INLINE void int8_tile(shape s, tile *t) {
    const size_t length = s.source == INT8_CODES ? t->depth : t->group_size;
    if (s.rows + 2 >= TILE_ROWS && s.source != INT4_NIBBLES && !(length % LB_INT8_BLOCK))
        int8_blocks(s, t, true);
    else
        int8_blocks(s, t, false);
}

/* Up to this many rows, fp16 is turned into integers in registers. */
enum { FEW_FP16_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4 };

INLINE void one_tile(shape s, tile *t) {
    if (s.rows > TILE_ROWS || s.panels > TILE_PANELS) return;
    if (s.source == HALVES_AS_INT16 && s.rows > FEW_FP16_ROWS) return;
    s.source <= HALVES ? float_tile(s, t) : s.source <= E4M3 ? int16_tile(s, t) : int8_tile(s, t);
}

/* Each shape is a function of its own, which leaves it all the registers. A table holds one source's. */
enum { MOST_TILE_ROWS = 6 };
_Static_assert(TILE_ROWS <= MOST_TILE_ROWS && TILE_PANELS <= LB_CHUNK_PANELS, "the tile is too large");
typedef void (*const tile_table[LB_CHUNK_PANELS + 1][MOST_TILE_ROWS + 1])(tile *);

/* clang-format off */
#define HEIGHTS(DO, ...) DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) \
                         DO(4, __VA_ARGS__) DO(5, __VA_ARGS__) DO(6, __VA_ARGS__)
#define SHAPES(DO, ...) HEIGHTS(DO, 1, __VA_ARGS__) HEIGHTS(DO, 2, __VA_ARGS__) HEIGHTS(DO, 4, __VA_ARGS__)
#define DEFINE(rows, panels, name, source) \
    static void name##_##rows##x##panels(tile *t) { one_tile((shape){rows, panels, source}, t); }
#define LIST(rows, panels, name) [panels][rows] = name##_##rows##x##panels,
#define TILES(name, source) SHAPES(DEFINE, name, source) static tile_table name = {SHAPES(LIST, name)};
/* clang-format on */

TILES(tiles_of_floats, FLOATS)
TILES(tiles_of_halves, HALVES)
TILES(tiles_of_int16, INT16S)
TILES(tiles_of_halves_as_int16, HALVES_AS_INT16)
TILES(tiles_of_e4m3, E4M3)
TILES(tiles_of_int4_bytes, INT4_BYTES)
TILES(tiles_of_int4_nibbles, INT4_NIBBLES)
TILES(tiles_of_int8, INT8_CODES)

/* Splits the rows evenly among as few tiles as will hold them. `t` says where the weights are. */
INLINE void run_tiles(const tile_table table, const lb_chunk *chunk, tile *t) {
    static const _Alignas(64) float zeros[TILE_PANELS * LB_PANEL];
    const size_t panels = chunk->panels, tiles = lb_ceil_div(chunk->row_count, TILE_ROWS);
    const size_t least = chunk->row_count / tiles, larger = chunk->row_count % tiles;
    t->panel_bytes = chunk->panel_bytes;
    t->depth = chunk->depth;
    t->rows = chunk->rows;
    t->row_offset_bytes = chunk->row_offset_bytes;
    t->scales = chunk->scales;
    t->sums = chunk->sums;
    t->sum_stride = chunk->sum_stride;
    t->earlier_stride = chunk->is_first ? 0 : t->sum_stride;
    t->ahead = (uintptr_t)chunk->next_weights;
    t->ahead_step_bytes =
        lb_ceil_div(LB_LINE_BYTES, lb_min(tiles, PREFETCHING_TILES)) - (panels - 1) * chunk->panel_bytes;
    for (size_t index = 0; index < tiles; index++) {
        const size_t rows = least + (index < larger);
        if (index == PREFETCHING_TILES) t->ahead = 0;
        t->earlier = chunk->is_first ? zeros : t->sums;
        table[panels][rows](t);
        t->rows += rows;
        t->sums += rows * t->sum_stride;
    }
}
