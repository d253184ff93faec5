#include "product.h"

#include <stdlib.h>

enum {
    BLOCK_ROWS = 144, /* a task is up to this many rows... */
    BLOCK_PANELS = 8, /* ...by this many panels */
    FEW_ROWS = 32,
    CACHED_ROW_BYTES = 1 << 18, /* rows that total more would not stay in the L2 cache between panels */
    ROUNDING_VALUES = 1 << 14,  /* activations rounded by one task */
};

typedef struct {
    const lb_product *product;
    const lb_isa *isa;
    lb_row_kind kind;
    size_t taps, row_bytes, block_rows, block_panels, panel_blocks;
    const uint8_t *rounded;      /* the input's rows as `kind` */
    const uint8_t *zeros;        /* a row of padding, of any kind */
    const uint8_t *needs_floats; /* for each input row; NULL when none does */
    ptrdiff_t *sources; /* [tap][output row]: the input row, or -1 for padding; NULL without a window */
} plan;

typedef struct {
    size_t count, indices[BLOCK_ROWS];
} row_list;

static lb_row_kind fastest_kind(const lb_product *p) {
    if (p->exact) return LB_FLOAT_ROWS;
    if (p->weights.format == LB_INT4) return LB_INT8_ROWS;
    return p->weights.format == LB_E4M3FNUZ || p->weights.format == LB_E4M3FN ? LB_INT16_ROWS : LB_FLOAT_ROWS;
}

static void map_window(const lb_window *w, size_t images, ptrdiff_t *source) {
    for (size_t tap = 0; tap < w->kernel[0] * w->kernel[1]; tap++) {
        /* Positions before the image wrap around, so one comparison finds the padding on both sides. */
        size_t top = tap / w->kernel[1] * w->dilations[0] - w->pads_before[0];
        size_t left = tap % w->kernel[1] * w->dilations[1] - w->pads_before[1];
        for (size_t image = 0; image < images; image++)
            for (size_t i = 0, y = top; i < w->output[0]; i++, y += w->strides[0])
                for (size_t j = 0, x = left; j < w->output[1]; j++, x += w->strides[1])
                    *source++ = y < w->input[0] && x < w->input[1]
                                    ? (ptrdiff_t)((image * w->input[0] + y) * w->input[1] + x)
                                    : -1;
    }
}

static ptrdiff_t source_row(const plan *s, size_t tap, size_t row) {
    return s->sources ? s->sources[tap * s->product->output_rows + row] : (ptrdiff_t)row;
}

typedef struct {
    const lb_product *product;
    size_t task_rows;
    uint8_t *out; /* the rows, then a byte for each that says whether it needs floats after all */
} rounding;

static void round_rows(void *argument, size_t task) {
    const rounding *r = argument;
    const lb_product *p = r->product;
    const lb_isa *isa = lb_active_isa();
    const lb_row_kind kind = fastest_kind(p);
    const size_t row_bytes = lb_row_bytes(&p->weights, kind, p->input_width);
    uint8_t *needs_floats = r->out + p->input_rows * row_bytes;
    for (size_t row = task * r->task_rows; row < lb_min((task + 1) * r->task_rows, p->input_rows); row++)
        needs_floats[row] = !isa->round_row(&p->weights, kind, p->input + row * p->input_width,
                                            p->input_width, r->out + row * row_bytes);
}

size_t lb_rounded_bytes(const lb_product *p) {
    const lb_row_kind kind = fastest_kind(p);
    return kind == LB_FLOAT_ROWS ? 0 : p->input_rows * (lb_row_bytes(&p->weights, kind, p->input_width) + 1);
}

void lb_round_input(const lb_product *p, uint8_t *out, lb_threads threads) {
    rounding r = {p, lb_ceil_div(ROUNDING_VALUES, p->input_width), out};
    if (lb_rounded_bytes(p))
        threads.run(threads.pool, round_rows, lb_ceil_div(p->input_rows, r.task_rows), &r);
}

static void finish_panels(const plan *s, lb_row_kind kind, const row_list *rows, size_t panel, size_t count,
                          const float *sums) {
    const lb_product *p = s->product;
    const lb_weights *w = &p->weights;
    size_t first = panel * LB_PANEL;
    lb_finish finish = {
        .sums = sums,
        .residual = p->residual ? p->residual + first : NULL,
        .output = p->output + first,
        .row_indices = rows->indices,
        .row_count = rows->count,
        .row_stride = w->columns,
        .columns = lb_min(count * LB_PANEL, w->columns - first),
        .activation = p->activation,
    };
    /* An e4m3 value as an int16 is 2048 times its value as a half. */
    float unit = lb_half_unit(w->format) * (kind == LB_INT16_ROWS ? 0x1p-11f : 1.0f);
    for (size_t i = 0; i < count; i++) {
        const lb_panel_header *header = (const lb_panel_header *)lb_panel(w, panel + i);
        for (size_t lane = 0; lane < LB_PANEL; lane++)
            finish.factors[i * LB_PANEL + lane] =
                w->format == LB_INT4 ? 1.0f : unit * lb_power_of_two(-header->log2_scale[lane]);
    }
    if (p->bias) memcpy(finish.bias, p->bias + first, finish.columns * sizeof(float));
    s->isa->finish(&finish);
}

/* Takes the panels together through the depth, so that each stretch of the rows is fetched once. */
static void multiply_panels(const plan *s, lb_row_kind kind, const row_list *rows, size_t first,
                            size_t count) {
    const lb_product *p = s->product;
    const lb_weights *w = &p->weights;
    const uint8_t *base = kind == LB_FLOAT_ROWS ? (const uint8_t *)p->input : s->rounded;
    const size_t row_bytes = kind == LB_FLOAT_ROWS ? p->input_width * sizeof(float) : s->row_bytes;
    const size_t panel_sums = rows->count * LB_PANEL;
    const uint8_t *pointers[BLOCK_ROWS];
    _Alignas(64) float sums[BLOCK_PANELS * BLOCK_ROWS * LB_PANEL];
    memset(sums, 0, count * panel_sums * sizeof(float));

    const size_t chunk_depth =
        w->format == LB_FP16 && s->isa->tile_panels > 1 ? LB_CHUNK_DEPTH / 2 : LB_CHUNK_DEPTH;
    lb_chunk chunk = {.panel_bytes = w->panel_bytes, .rows = pointers, .row_count = rows->count};
    size_t start = lb_depth_offset(w, 0);
    for (size_t tap = 0; tap < s->taps; tap++) {
        for (size_t i = 0; i < rows->count; i++) {
            ptrdiff_t source = source_row(s, tap, rows->indices[i]);
            pointers[i] = source < 0 ? s->zeros : base + (size_t)source * row_bytes;
        }
        for (size_t k = 0; k < p->input_width; k += chunk_depth) {
            chunk.depth = lb_min(chunk_depth, p->input_width - k);
            chunk.row_offset_bytes = lb_row_bytes(w, kind, k);
            size_t end = lb_depth_offset(w, tap * p->input_width + k + chunk.depth);
            chunk.weight_bytes = end - start;
            for (size_t i = 0; i < count; i += chunk.panels) {
                chunk.panels = lb_chunk_panels(s->isa->tile_panels, count - i);
                chunk.weights = lb_panel(w, first + i) + start;
                chunk.next_weights = i + chunk.panels < count ? chunk.weights + chunk.panels * w->panel_bytes
                                     : end < w->panel_bytes   ? lb_panel(w, first) + end
                                                              : lb_panel(w, first + count);
                chunk.sums = sums + i * panel_sums;
                s->isa->accumulate(w, kind, &chunk);
            }
            start = end;
        }
    }
    for (size_t i = 0; i < count; i += chunk.panels) {
        chunk.panels = lb_chunk_panels(s->isa->tile_panels, count - i);
        finish_panels(s, kind, rows, first + i, chunk.panels, sums + i * panel_sums);
    }
}

static lb_row_kind kind_for_panel(const lb_weights *w, lb_row_kind kind, size_t panel) {
    bool floats = kind == LB_INT16_ROWS && ((const lb_panel_header *)lb_panel(w, panel))->float_only;
    return floats ? LB_FLOAT_ROWS : kind;
}

static void multiply_rows(const plan *s, lb_row_kind kind, const row_list *rows, size_t first, size_t end) {
    const lb_weights *w = &s->product->weights;
    if (!rows->count) return;
    bool together = s->taps > 1 || rows->count * lb_row_bytes(w, kind, w->depth) > CACHED_ROW_BYTES;
    for (size_t count; first < end; first += count) {
        lb_row_kind panel_kind = kind_for_panel(w, kind, first);
        for (count = 1; (together || count < s->isa->tile_panels) && first + count < end; count++)
            if (kind_for_panel(w, kind, first + count) != panel_kind) break;
        multiply_panels(s, panel_kind, rows, first, count);
    }
}

static void multiply_block(void *argument, size_t task) {
    const plan *s = argument;
    const size_t first_row = task / s->panel_blocks * s->block_rows;
    const size_t first_panel = task % s->panel_blocks * s->block_panels;
    row_list fast, careful;
    fast.count = careful.count = 0;
    for (size_t row = first_row; row < lb_min(first_row + s->block_rows, s->product->output_rows); row++) {
        row_list *list = &fast;
        for (size_t tap = 0; tap < s->taps && s->needs_floats; tap++) {
            ptrdiff_t source = source_row(s, tap, row);
            if (source >= 0 && s->needs_floats[source]) list = &careful;
        }
        list->indices[list->count++] = row;
    }
    const size_t end_panel = lb_min(first_panel + s->block_panels, lb_panel_count(&s->product->weights));
    multiply_rows(s, s->kind, &fast, first_panel, end_panel);
    multiply_rows(s, LB_FLOAT_ROWS, &careful, first_panel, end_panel);
}

bool lb_multiply(const lb_product *p, lb_threads threads) {
    if (!p->output_rows) return true;
    const lb_window *window = p->window;
    const size_t row_blocks = lb_ceil_div(p->output_rows, BLOCK_ROWS);
    plan s = {
        .product = p,
        .isa = lb_active_isa(),
        .kind = fastest_kind(p),
        .taps = window ? window->kernel[0] * window->kernel[1] : 1,
        .block_rows = lb_ceil_div(p->output_rows, row_blocks),
        /* Few rows make few tasks, which threads share out more evenly when they are narrow. */
        .block_panels = p->output_rows <= FEW_ROWS ? LB_CHUNK_PANELS : BLOCK_PANELS,
    };
    s.panel_blocks = lb_ceil_div(lb_panel_count(&p->weights), s.block_panels);
    s.row_bytes = lb_row_bytes(&p->weights, s.kind, p->input_width);
    const size_t source_bytes = window ? s.taps * p->output_rows * sizeof(ptrdiff_t) : 0;
    const size_t zero_bytes = window ? p->input_width * sizeof(float) + s.row_bytes : 0;
    uint8_t *scratch = malloc(source_bytes + zero_bytes + (p->rounded ? 0 : lb_rounded_bytes(p)) + 1);
    if (!scratch) return false;
    s.zeros = memset(scratch + source_bytes, 0, zero_bytes);
    if (!p->rounded) lb_round_input(p, scratch + source_bytes + zero_bytes, threads);
    s.rounded = p->rounded ? p->rounded : scratch + source_bytes + zero_bytes;
    if (s.kind != LB_FLOAT_ROWS && memchr(s.rounded + p->input_rows * s.row_bytes, true, p->input_rows))
        s.needs_floats = s.rounded + p->input_rows * s.row_bytes;
    if (window) {
        s.sources = (ptrdiff_t *)scratch;
        map_window(window, p->output_rows / (window->output[0] * window->output[1]), s.sources);
    }
    threads.run(threads.pool, multiply_block, row_blocks * s.panel_blocks, &s);
    free(scratch);
    return true;
}
