#include "gemm/gemm.h"

#include <stdlib.h>

enum {
    BLOCK_ROWS = 144, /* a task is up to this many rows, by LB_BLOCK_PANELS panels */
    FEW_ROWS = 32,
    ROUNDING_VALUES = 1 << 14, /* activations rounded by one task */
};

typedef struct {
    const lb_gemm *product;
    const lb_isa *isa;
    lb_window window;
    bool is_pointwise; /* each output row reads the input row of its own number, so needs no window */
    size_t taps, row_bytes, block_rows, block_panels, panel_blocks;
    const uint8_t *rounded;      /* the input's rows as the product's kind */
    const uint8_t *zeros;        /* a row of padding, of any kind */
    const uint8_t *needs_floats; /* for each input row; NULL when none does */
} plan;

/* Output rows, and where each one's window starts. Places before the image wrap around, so that one
 * comparison finds the padding on both sides. */
typedef struct {
    size_t count, indices[BLOCK_ROWS], tops[BLOCK_ROWS], lefts[BLOCK_ROWS], sources[BLOCK_ROWS];
} row_list;

static void list_rows(const plan *s, size_t first, size_t end, row_list *rows) {
    const lb_window *w = &s->window;
    rows->count = end - first;
    if (s->is_pointwise) {
        for (size_t n = 0; n < end - first; n++) rows->indices[n] = first + n;
        return;
    }
    size_t j = first % w->output[1], i = first / w->output[1] % w->output[0];
    size_t image = first / w->output[1] / w->output[0];
    for (size_t n = 0; n < rows->count; n++) {
        const size_t top = i * w->strides[0] - w->pads_before[0],
                     left = j * w->strides[1] - w->pads_before[1];
        rows->indices[n] = first + n;
        rows->tops[n] = top;
        rows->lefts[n] = left;
        rows->sources[n] = (image * w->input[0] + top) * w->input[1] + left;
        if (++j == w->output[1]) j = 0, i++;
        if (i == w->output[0]) i = 0, image++;
    }
}

/* What each listed row reads at one tap of its window: an input row, or the row of zeros. */
static void point_at_tap(const plan *s, const row_list *rows, size_t tap, const uint8_t *base,
                         size_t row_bytes, const uint8_t **pointers) {
    const lb_window *w = &s->window;
    const uint8_t *padding = s->zeros;
    if (s->is_pointwise) {
        for (size_t n = 0, count = rows->count; n < count; n++)
            pointers[n] = base + rows->indices[n] * row_bytes;
        return;
    }
    const size_t down = tap / w->kernel[1] * w->dilations[0], right = tap % w->kernel[1] * w->dilations[1];
    const size_t height = w->input[0], width = w->input[1], shift = down * width + right;
    for (size_t n = 0, count = rows->count; n < count; n++)
        pointers[n] = rows->tops[n] + down < height && rows->lefts[n] + right < width
                          ? base + (rows->sources[n] + shift) * row_bytes
                          : padding;
}

typedef struct {
    const lb_gemm *product;
    size_t task_rows;
    uint8_t *out; /* the rows, then a byte for each that says whether it needs floats after all */
} rounding;

static lb_row_layout input_layout(const lb_gemm *p) {
    return lb_lay_out_row(&p->weights, p->kind, p->input_width);
}

static void round_rows(void *argument, size_t task) {
    const rounding *r = argument;
    const lb_gemm *p = r->product;
    const lb_row_layout layout = input_layout(p);
    const size_t first = task * r->task_rows;
    lb_active_isa()->round_rows(&layout, p->input + first * p->input_stride, p->input_stride,
                                lb_min(r->task_rows, p->input_rows - first), r->out + first * layout.bytes,
                                r->out + p->input_rows * layout.bytes + first);
}

size_t lb_rounded_bytes(const lb_gemm *p) {
    return p->kind == LB_FLOAT_ROWS ? 0 : p->input_rows * (input_layout(p).bytes + 1);
}

void lb_round_input(const lb_gemm *p, uint8_t *out, lb_threads threads) {
    rounding r = {p, lb_ceil_div(ROUNDING_VALUES, p->input_width), out};
    if (lb_rounded_bytes(p))
        threads.run(threads.pool, round_rows, lb_ceil_div(p->input_rows, r.task_rows), &r);
}

static void finish_panels(const plan *s, lb_row_kind kind, const row_list *rows, size_t panel, size_t count,
                          const float *sums) {
    const lb_gemm *p = s->product;
    const size_t start = panel * LB_PANEL, end = lb_min(start + count * LB_PANEL, p->end_column);
    float factors[(LB_BLOCK_PANELS + 1) * LB_PANEL], bias[(LB_BLOCK_PANELS + 1) * LB_PANEL];
    for (size_t i = 0; i <= count; i++) {
        memset(bias + i * LB_PANEL, 0, LB_LINE_BYTES);
        i < count ? lb_column_factors(&p->weights, panel + i, kind, factors + i * LB_PANEL)
                  : (void)memset(factors + i * LB_PANEL, 0, LB_LINE_BYTES);
    }
    if (p->bias) memcpy(bias, p->bias + start, (end - start) * sizeof(float));
    /* Columns that start in the middle of a panel, as a group's may, are finished by themselves. */
    for (size_t first = start < p->first_column ? p->first_column : start, stop; first < end; first = stop) {
        const size_t offset = first - start, lane = first % LB_PANEL;
        stop = lane ? lb_min(first - lane + LB_PANEL, end) : end;
        s->isa->apply_epilogue(&(lb_epilogue){
            .sums = sums + offset,
            .factors = factors + offset,
            .bias = bias + offset,
            .residual = p->residual ? p->residual + first : NULL,
            .output = p->output + first,
            .row_indices = rows->indices,
            .row_count = rows->count,
            .row_stride = p->weights.columns,
            .columns = stop - first,
            .activation = p->activation,
        });
    }
}

/* Takes the panels together through the depth, so that each stretch of the rows is fetched once. */
static void multiply_panels(const plan *s, lb_row_kind kind, const row_list *rows, size_t first,
                            size_t count) {
    const lb_gemm *p = s->product;
    const lb_weights *w = &p->weights;
    const uint8_t *base = kind == LB_FLOAT_ROWS ? (const uint8_t *)p->input : s->rounded;
    const size_t row_bytes = kind == LB_FLOAT_ROWS ? p->input_stride * sizeof(float) : s->row_bytes;
    const uint8_t *pointers[BLOCK_ROWS];
    _Alignas(64) float sums[BLOCK_ROWS * LB_SUM_STRIDE];

    /* Four panels of halves, and the floats made from them, would not fit the L1 cache at the full depth. */
    const size_t chunk_depth = kind == LB_FLOAT_ROWS && w->format->line_depth && w->format->line_depth <= 2 &&
                                       s->isa->tile_panels > 1
                                   ? LB_CHUNK_DEPTH / 2
                                   : LB_CHUNK_DEPTH;
    const size_t chunk_row_bytes = lb_lay_out_row(w, kind, chunk_depth).bytes;
    lb_chunk chunk = {.panel_bytes = w->panel_bytes,
                      .rows = pointers,
                      .row_count = rows->count,
                      .sum_stride = LB_SUM_STRIDE,
                      .is_first = true};
    size_t start = lb_depth_offset(w, 0);
    for (size_t tap = 0; tap < s->taps; tap++) {
        point_at_tap(s, rows, tap, base, row_bytes, pointers);
        chunk.row_offset_bytes = 0;
        for (size_t k = 0; k < p->input_width; k += chunk_depth, chunk.row_offset_bytes += chunk_row_bytes) {
            chunk.depth = lb_min(chunk_depth, p->input_width - k);
            const size_t scales = lb_scales_offset(w, tap * p->input_width + k);
            const size_t end = lb_depth_offset(w, tap * p->input_width + k + chunk.depth);
            chunk.weight_bytes = end - start;
            for (size_t i = 0; i < count; i += chunk.panels) {
                chunk.panels = lb_chunk_panels(s->isa->tile_panels, count - i);
                chunk.weights = lb_panel(w, first + i) + start;
                chunk.scales = lb_panel(w, first + i) + scales;
                chunk.next_weights = i + chunk.panels < count ? chunk.weights + chunk.panels * w->panel_bytes
                                     : end < w->panel_bytes   ? lb_panel(w, first) + end
                                                              : lb_panel(w, first + count);
                chunk.sums = sums + i * LB_PANEL;
                s->isa->accumulate(w, kind, &chunk);
            }
            start = end;
            chunk.is_first = false;
        }
    }
    finish_panels(s, kind, rows, first, count, sums);
}

static lb_row_kind kind_for_panel(const lb_weights *w, lb_row_kind kind, size_t panel) {
    return lb_is_float_only(w, panel) ? LB_FLOAT_ROWS : kind;
}

static void multiply_rows(const plan *s, lb_row_kind kind, const row_list *rows, size_t first, size_t end) {
    const lb_weights *w = &s->product->weights;
    if (!rows->count) return;
    /* Few rows wait on memory, which is quickest when it is read in order, a panel at a time. */
    const size_t most = rows->count <= FEW_ROWS && s->taps == 1 ? s->isa->tile_panels : LB_BLOCK_PANELS;
    for (size_t count; first < end; first += count) {
        lb_row_kind panel_kind = kind_for_panel(w, kind, first);
        for (count = 1; count < most && first + count < end; count++)
            if (kind_for_panel(w, kind, first + count) != panel_kind) break;
        multiply_panels(s, panel_kind, rows, first, count);
    }
}

/* Moves each output row that reads an input row which needs floats to `float_rows`. */
static void split_off_float_rows(const plan *s, row_list *rows, row_list *float_rows) {
    const uint8_t *flags[BLOCK_ROWS];
    bool needs_floats[BLOCK_ROWS] = {false};
    const size_t count = rows->count;
    for (size_t tap = 0; tap < s->taps; tap++) {
        point_at_tap(s, rows, tap, s->needs_floats, 1, flags);
        for (size_t n = 0; n < count; n++) needs_floats[n] |= *flags[n] != 0;
    }
    rows->count = 0;
    for (size_t n = 0; n < count; n++) {
        row_list *list = needs_floats[n] ? float_rows : rows;
        const size_t at = list->count++;
        list->indices[at] = rows->indices[n];
        if (s->is_pointwise) continue;
        list->tops[at] = rows->tops[n];
        list->lefts[at] = rows->lefts[n];
        list->sources[at] = rows->sources[n];
    }
}

static void multiply_block(void *argument, size_t task) {
    const plan *s = argument;
    const size_t first_row = task / s->panel_blocks * s->block_rows;
    const size_t first_panel = s->product->first_column / LB_PANEL + task % s->panel_blocks * s->block_panels;
    const size_t end_panel =
        lb_min(first_panel + s->block_panels, lb_ceil_div(s->product->end_column, LB_PANEL));
    row_list fast, float_rows;
    float_rows.count = 0;
    list_rows(s, first_row, lb_min(first_row + s->block_rows, s->product->output_rows), &fast);
    if (s->needs_floats) split_off_float_rows(s, &fast, &float_rows);
    multiply_rows(s, s->product->kind, &fast, first_panel, end_panel);
    multiply_rows(s, LB_FLOAT_ROWS, &float_rows, first_panel, end_panel);
}

static bool is_pointwise(const lb_window *w) {
    return lb_taps(w) == 1 && w->strides[0] == 1 && w->strides[1] == 1 && w->input[0] == w->output[0] &&
           w->input[1] == w->output[1];
}

bool lb_multiply(const lb_gemm *p, lb_threads threads) {
    if (!p->output_rows) return true;
    const lb_window one_tap = {{1, p->input_rows}, {1, p->output_rows}, {1, 1}, {1, 1}, {1, 1}, {0, 0}};
    const lb_window *window = p->window ? p->window : &one_tap;
    const size_t row_blocks = lb_ceil_div(p->output_rows, BLOCK_ROWS);
    plan s = {
        .product = p,
        .isa = lb_active_isa(),
        .window = *window,
        .is_pointwise = is_pointwise(window),
        .taps = lb_taps(window),
        .block_rows = lb_ceil_div(p->output_rows, row_blocks),
        /* Few rows make few tasks, which threads share out more evenly when they are narrow. */
        .block_panels = p->output_rows <= FEW_ROWS ? LB_CHUNK_PANELS : LB_BLOCK_PANELS,
    };
    s.panel_blocks =
        lb_ceil_div(lb_ceil_div(p->end_column, LB_PANEL) - p->first_column / LB_PANEL, s.block_panels);
    s.row_bytes = input_layout(p).bytes;
    const size_t zero_bytes = p->window ? p->input_width * sizeof(float) + s.row_bytes : 0;
    uint8_t *scratch = malloc(zero_bytes + (p->rounded ? 0 : lb_rounded_bytes(p)) + 1);
    if (!scratch) return false;
    s.zeros = memset(scratch, 0, zero_bytes);
    if (!p->rounded) lb_round_input(p, scratch + zero_bytes, threads);
    s.rounded = p->rounded ? p->rounded : scratch + zero_bytes;
    if (p->kind != LB_FLOAT_ROWS && memchr(s.rounded + p->input_rows * s.row_bytes, true, p->input_rows))
        s.needs_floats = s.rounded + p->input_rows * s.row_bytes;
    threads.run(threads.pool, multiply_block, row_blocks * s.panel_blocks, &s);
    free(scratch);
    return true;
}
