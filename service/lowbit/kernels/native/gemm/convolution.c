#include "gemm/convolution.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    FEWEST_TAP_CHANNELS = 16, /* with fewer, a product for each tap would mostly be starting and finishing */
    UNFOLDED_ROWS = 144,
    TASK_VALUES = 1 << 14,
};

typedef struct {
    const lb_channelwise *c;
    size_t rows, task_rows;
} channelwise_job;

static void reduce_rows(void *argument, size_t task) {
    const channelwise_job *job = argument;
    const size_t height = job->c->window.output[0];
    for (size_t row = task * job->task_rows; row < lb_min((task + 1) * job->task_rows, job->rows); row++)
        lb_active_isa()->reduce_windows(job->c, row / height, row % height);
}

void lb_reduce_windows(const lb_channelwise *c, size_t images, lb_threads threads) {
    const size_t row_values = c->window.output[1] * c->channels;
    if (!row_values) return;
    channelwise_job job = {c, images * c->window.output[0], lb_ceil_div(TASK_VALUES, row_values)};
    threads.run(threads.pool, reduce_rows, lb_ceil_div(job.rows, job.task_rows), &job);
}

/* The weights as floats, [depth][columns]. */
static void decode_weights(const lb_weights *w, float *restrict out) {
    _Alignas(64) float decoded[LB_CHUNK_DEPTH * LB_PANEL], factors[LB_PANEL];
    for (size_t panel = 0, first = 0; first < w->columns; panel++, first += LB_PANEL) {
        const size_t count = lb_min(LB_PANEL, w->columns - first);
        lb_column_factors(w, panel, LB_FLOAT_ROWS, factors);
        for (size_t k = 0; k < w->depth; k += LB_CHUNK_DEPTH) {
            const size_t depth = lb_min(LB_CHUNK_DEPTH, w->depth - k), start = lb_depth_offset(w, k);
            const lb_chunk chunk = {.weights = lb_panel(w, panel) + start,
                                    .scales = lb_panel(w, panel) + lb_scales_offset(w, k),
                                    .weight_bytes = lb_depth_offset(w, k + depth) - start,
                                    .depth = depth};
            lb_active_isa()->decode_panel(w, &chunk, decoded);
            for (size_t i = 0; i < depth; i++) {
                float *row = decoded + i * LB_PANEL, *to = out + (k + i) * w->columns + first;
                for (size_t lane = 0; lane < LB_PANEL; lane++) row[lane] *= factors[lane];
                count == LB_PANEL ? memcpy(to, row, LB_LINE_BYTES) : memcpy(to, row, count * sizeof(float));
            }
        }
    }
}

static bool convolve_depthwise(const lb_gemm *p, lb_threads threads) {
    const size_t channels = p->weights.columns, values = p->weights.depth * channels;
    float *weights = aligned_alloc(LB_LINE_BYTES, lb_round_up(values + channels, LB_PANEL) * sizeof(float));
    if (!weights) return false;
    decode_weights(&p->weights, weights);
    for (size_t k = 0; k < channels; k++) weights[values + k] = p->bias ? p->bias[k] : 0.0f;
    const lb_channelwise c = {*p->window, LB_WEIGHTED_SUM, channels,      p->input,
                              weights,    p->residual,     p->activation, p->output};
    lb_reduce_windows(&c, p->output_rows / (c.window.output[0] * c.window.output[1]), threads);
    free(weights);
    return true;
}

/* im2col for one output pixel: its window as one row. */
static void unfold_pixel(const lb_gemm *p, size_t image, lb_span down, lb_span across, float *out) {
    const lb_window *w = p->window;
    const size_t channels = p->input_width;
    memset(out, 0, p->weights.depth * sizeof(float));
    for (size_t i = down.first, y = down.source; i < down.end; i++, y += w->dilations[0])
        for (size_t j = across.first, x = across.source; j < across.end; j++, x += w->dilations[1])
            memcpy(out + (i * w->kernel[1] + j) * channels,
                   p->input + ((image * w->input[0] + y) * w->input[1] + x) * p->input_stride,
                   channels * sizeof(float));
}

/* The same for `count` adjacent pixels whose windows have no padding, four floats at a time. The last four of
 * a run overlap those before them. */
static void unfold_inner_pixels(const lb_gemm *p, const float *corner, size_t run_taps, size_t count,
                                float *out) {
    const lb_window *w = p->window;
    const size_t run = run_taps * p->input_width, step = w->strides[1] * p->input_stride,
                 depth = p->weights.depth;
    for (size_t i = 0; i < w->kernel[0]; i++)
        for (size_t j = 0; j < w->kernel[1]; j += run_taps, out += run) {
            const float *from =
                corner + (i * w->dilations[0] * w->input[1] + j * w->dilations[1]) * p->input_stride;
            for (size_t k = 0; k < run; k += 4)
                for (size_t n = 0, at = lb_min(k, run - 4); n < count; n++)
                    memcpy(out + n * depth + at, from + n * step + at, 4 * sizeof(float));
        }
}

static void unfold(const lb_gemm *p, size_t first, size_t end, float *out) {
    enum { MOST_PIXELS = 16 }; /* so that their rows stay in the L1 cache */
    const lb_window *w = p->window;
    const size_t run_taps = w->dilations[1] == 1 && p->input_stride == p->input_width ? w->kernel[1] : 1;
    const size_t reach = (w->kernel[1] - 1) * w->dilations[1];
    for (size_t count; first < end; first += count, out += count * p->weights.depth) {
        const size_t x = first % w->output[1], row = first / w->output[1], image = row / w->output[0];
        const lb_span down = lb_window_span(w, 0, row % w->output[0]), across = lb_window_span(w, 1, x);
        count = 1;
        if ((down.end - down.first) * (across.end - across.first) < lb_taps(w) ||
            run_taps * p->input_width < 4) {
            unfold_pixel(p, image, down, across, out);
            continue;
        }
        const size_t inside = (w->input[1] - 1 - across.source - reach) / w->strides[1] + 1;
        count = lb_min(lb_min(inside, MOST_PIXELS), lb_min(w->output[1] - x, end - first));
        const size_t corner = (image * w->input[0] + down.source) * w->input[1] + across.source;
        unfold_inner_pixels(p, p->input + corner * p->input_stride, run_taps, count, out);
    }
}

typedef struct {
    const lb_gemm *product;
    size_t task_rows;
    atomic_bool out_of_memory;
} unfolding;

static void multiply_unfolded(void *argument, size_t task) {
    unfolding *job = argument;
    lb_gemm p = *job->product;
    const size_t first = task * job->task_rows, count = lb_min(job->task_rows, p.output_rows - first);
    float *rows = malloc(count * p.weights.depth * sizeof(float));
    if (rows) unfold(&p, first, first + count, rows);
    p.window = NULL;
    p.input = rows;
    p.input_rows = p.output_rows = count;
    p.input_width = p.input_stride = p.weights.depth;
    p.output += first * p.weights.columns;
    if (p.residual) p.residual += first * p.weights.columns;
    if (!rows || !lb_multiply(&p, lb_one_thread)) job->out_of_memory = true;
    free(rows);
}

static bool convolve_group(const lb_gemm *p, lb_threads threads) {
    const size_t channels = p->input_width;
    if (lb_taps(p->window) == 1 ||
        (channels >= FEWEST_TAP_CHANNELS && !(channels % lb_depth_alignment(&p->weights))))
        return lb_multiply(p, threads);
    const size_t tasks = lb_ceil_div(p->output_rows, UNFOLDED_ROWS);
    unfolding job = {p, lb_ceil_div(p->output_rows, tasks), false};
    threads.run(threads.pool, multiply_unfolded, tasks, &job);
    return !job.out_of_memory;
}

bool lb_convolve(const lb_gemm *p, size_t groups, lb_threads threads) {
    if (!p->output_rows) return true;
    if (groups > 1 && p->input_width == 1 && p->weights.columns == groups)
        return convolve_depthwise(p, threads);
    lb_gemm group = *p;
    for (size_t index = 0, columns = p->weights.columns / groups; index < groups; index++) {
        if (p->input_rows) group.input = p->input + index * p->input_width;
        group.first_column = index * columns;
        group.end_column = group.first_column + columns;
        if (!convolve_group(&group, threads)) return false;
    }
    return true;
}
