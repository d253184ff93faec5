/* Checks the active instruction set against double-precision arithmetic, over seeded ragged shapes.
 *
 * It needs no ONNX Runtime, so it also runs under sanitizers and emulators. Every buffer has its exact size,
 * for AddressSanitizer's sake. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemm/gemm.h"

#define ID(weights) ((lb_format_id)((weights)->format - lb_formats))

static uint64_t state = 1;
static size_t below(size_t limit) {
    return (size_t)((state = state * 6364136223846793005u + 1) >> 33) % limit;
}
static float uniform(void) { return (float)below(20001) / 10000.0f - 1.0f; }

static float *random_floats(size_t count) {
    float *values = malloc(count * sizeof(float) + !count);
    for (size_t i = 0; i < count; i++) values[i] = uniform();
    return values;
}

static void in_order(void *pool, lb_task task, size_t count, void *argument) {
    for (size_t index = 0; index < count; index++) (void)pool, task(argument, index);
}

static void expect(const char *what, int trial, float actual, double expected, double tolerance) {
    if (fabs(actual - expected) <= tolerance) return;
    printf("%s, trial %d: got %.9g, expected %.9g within %.3g\n", what, trial, actual, expected, tolerance);
    exit(1);
}

static uint16_t random_half(void) { return (uint16_t)(below(2) << 15 | (12 + below(4)) << 10 | below(1024)); }

static uint8_t *random_weights(const lb_weights *w) {
    uint8_t *data = calloc(lb_panel_count(w), w->panel_bytes);
    for (size_t at = 0; at < lb_panel_count(w) * w->panel_bytes; at += 2) {
        const size_t offset = at % w->panel_bytes;
        uint16_t pair = (uint16_t)below(1 << 16);
        if (ID(w) == LB_INT4) {
            if (offset % lb_group_bytes(w->group_size) >= w->group_size * 8) pair = random_half();
        } else if (offset < LB_LINE_BYTES) { /* the scales, then float_only */
            pair = offset < LB_PANEL ? pair & 0x0303 : offset == LB_PANEL && !below(4);
        } else if (ID(w) == LB_FP16) {
            pair = random_half();
        } else {
            for (int shift = 0; shift < 16; shift += 8)
                if (!isfinite(lb_float_from_half(lb_half_from_fp8(ID(w), (uint8_t)(pair >> shift)))))
                    pair &= (uint16_t) ~(0xff << shift);
        }
        memcpy(data + at, &pair, 2);
    }
    return data;
}

static double activate(lb_activation activation, double x) {
    if (activation == LB_GELU_ERF) return x * erfc(-x / sqrt(2)) / 2;
    if (activation == LB_GELU_TANH) return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    return activation == LB_RELU ? fmax(x, 0) : x;
}

static const float *tap_input(const lb_gemm *p, size_t row, size_t tap) {
    const lb_window *w = p->window;
    if (!w) return p->input + row * p->input_width;
    long y = (long)(row / w->output[1] * w->strides[0] + tap / w->kernel[1] * w->dilations[0]) -
             (long)w->pads_before[0];
    long x = (long)(row % w->output[1] * w->strides[1] + tap % w->kernel[1] * w->dilations[1]) -
             (long)w->pads_before[1];
    bool inside = y >= 0 && x >= 0 && y < (long)w->input[0] && x < (long)w->input[1];
    return inside ? p->input + ((size_t)y * w->input[1] + (size_t)x) * p->input_width : NULL;
}

static void compare_product(const lb_gemm *p, int trial) {
    const lb_weights *w = &p->weights;
    const bool is_e4m3 = ID(w) == LB_E4M3FNUZ || ID(w) == LB_E4M3FN;
    const double rounding = p->exact ? 1e-6 : ID(w) == LB_INT4 ? 1e-2 : is_e4m3 ? 2e-3 : 1e-6;
    float *column = malloc(w->depth * sizeof(float));
    for (size_t n = 0; n < w->columns; n++) {
        lb_decode_column(w, n, column);
        for (size_t row = 0; row < p->output_rows; row++) {
            double sum =
                       (p->bias ? p->bias[n] : 0.0) + (p->residual ? p->residual[row * w->columns + n] : 0.0),
                   energy = 0;
            for (size_t k = 0; k < w->depth; k++) {
                const float *x = tap_input(p, row, k / p->input_width);
                sum += x ? (double)x[k % p->input_width] * column[k] : 0;
                energy += (double)column[k] * column[k];
            }
            const double tolerance =
                2 * rounding * sqrt(energy) + 1e-6 * fabs(sum) + (is_e4m3 && !p->exact ? 0.1 : 1e-5);
            expect(w->format->name, trial, p->output[row * w->columns + n], activate(p->activation, sum),
                   2 * tolerance);
        }
    }
    free(column);
}

static void check_product(int trial) {
    lb_window window;
    lb_gemm p = {.exact = !below(3), .activation = (lb_activation)below(4), .input_width = 1 + below(600)};
    const size_t columns = 1 + below(trial % 10 ? 40 : 150), group_size = 16u << below(5);
    size_t taps = 1;
    p.input_rows = p.output_rows = below(trial % 7 ? 25 : 160);
    lb_weights_init(&p.weights, &lb_formats[trial % LB_FORMAT_COUNT], 1, 1, (int64_t)group_size);
    if (!below(4)) {
        for (size_t axis = 0; axis < 2; axis++) {
            window.input[axis] = 5 + below(3), window.kernel[axis] = 1 + below(3),
            window.strides[axis] = 1 + below(2);
            window.dilations[axis] = 1 + below(2), window.pads_before[axis] = below(3),
            window.output[axis] = 1 + below(5);
        }
        p.window = &window, taps = window.kernel[0] * window.kernel[1];
        p.input_width = lb_depth_step(&p.weights) * (1 + below(3));
        p.input_rows = window.input[0] * window.input[1], p.output_rows = window.output[0] * window.output[1];
    }
    lb_weights_init(&p.weights, p.weights.format, (int64_t)columns, (int64_t)(taps * p.input_width),
                    (int64_t)group_size);
    p.weights.data = random_weights(&p.weights);
    p.input = random_floats(p.input_rows * p.input_width);
    p.bias = below(2) ? random_floats(columns) : NULL;
    p.residual = below(2) ? random_floats(p.output_rows * columns) : NULL;
    p.output = random_floats(p.output_rows * columns);
    expect("memory", trial, lb_multiply(&p, (lb_threads){in_order, NULL}), 1, 0);
    compare_product(&p, trial);

    if (p.input_rows && !p.window) { /* a NaN reaches its own row, and no other */
        const float last = p.output[p.output_rows * columns - 1];
        ((float *)p.input)[below(p.input_width)] = NAN;
        lb_multiply(&p, (lb_threads){in_order, NULL});
        expect("NaN", trial, isnan(p.output[below(columns)]) ? 1.0f : 0.0f, 1, 0);
        if (p.input_rows > 1)
            expect("NaN's neighbour", trial, p.output[p.output_rows * columns - 1], last, 0);
    }
    free((void *)p.weights.data), free((void *)p.input), free((void *)p.bias), free((void *)p.residual),
        free(p.output);
}

static void check_attention(int trial) {
    lb_head h = {.queries = 1 + below(50),
                 .keys = 1 + below(50),
                 .key_size = 1 + below(40),
                 .value_size = 1 + below(40),
                 .scale = 0.7f};
    h.query = random_floats(h.queries * (h.query_stride = h.key_size));
    h.key = random_floats(h.keys * (h.key_stride = h.key_size));
    h.value = random_floats(h.keys * (h.value_stride = h.value_size));
    h.mask = random_floats(h.queries * (h.mask_strides[0] = h.keys)), h.mask_strides[1] = 1;
    h.output = random_floats(h.queries * (h.output_stride = h.value_size));
    expect("memory", trial, lb_active_isa()->attend(&h), 1, 0);
    for (size_t i = 0; i < h.queries; i++) {
        double total = 0, sums[40] = {0};
        for (size_t j = 0; j < h.keys; j++) {
            double score = h.mask[i * h.keys + j];
            for (size_t k = 0; k < h.key_size; k++)
                score += (double)h.scale * h.query[i * h.key_size + k] * h.key[j * h.key_size + k];
            total += exp(score);
            for (size_t k = 0; k < h.value_size; k++) sums[k] += exp(score) * h.value[j * h.value_size + k];
        }
        for (size_t k = 0; k < h.value_size; k++)
            expect("attention", trial, h.output[i * h.value_size + k], sums[k] / total, 1e-5);
    }
    free((void *)h.query), free((void *)h.key), free((void *)h.value), free((void *)h.mask), free(h.output);
}

static void check_norm(int trial) {
    const size_t size = 1 + below(100);
    float *x = random_floats(size), *residual = random_floats(size), *scale = random_floats(size),
          *y = random_floats(size);
    lb_active_isa()->normalize(&(lb_norm){x, residual, scale, x, y, size, 1e-2f});
    double mean = 0, variance = 1e-2;
    for (size_t k = 0; k < size; k++) mean += ((double)x[k] + residual[k]) / (double)size;
    for (size_t k = 0; k < size; k++) variance += pow(x[k] + residual[k] - mean, 2) / (double)size;
    for (size_t k = 0; k < size; k++)
        expect("norm", trial, y[k], (x[k] + residual[k] - mean) / sqrt(variance) * scale[k] + x[k], 1e-5);
    free(x), free(residual), free(scale), free(y);
}

int main(int count, char **arguments) {
    const int trials = count > 1 ? atoi(arguments[1]) : 300;
    if (!lb_active_isa()) return puts("this CPU cannot run that path"), 1;
    for (int trial = 0; trial < trials; trial++)
        check_product(trial), check_attention(trial), check_norm(trial);
    printf("%s passed %d trials\n", lb_active_isa()->name, trials);
}
