/* GEMM: the product of float rows and a compressed matrix, behind both MatMul and Conv.
 *
 * A convolution over channels-last images is a sum, over the taps of its window, of products with shifted
 * rows. A matrix product is the case of one tap. On one instruction set, results are
 * bit-identical at any batch size and thread count. */
#pragma once

#include "isa/isa.h"
#include "thread_pool.h"

/* Each pair is (height, width). */
typedef struct {
    size_t input[2], output[2], kernel[2], strides[2], dilations[2], pads_before[2];
} lb_window;

typedef struct {
    lb_weights weights;
    bool exact; /* no integer arithmetic */
    lb_activation activation;
    const lb_window *window; /* NULL for a matrix product */
    const float *input;
    size_t input_rows, input_width;
    const float *bias, *residual; /* each may be NULL */
    const uint8_t *rounded;       /* what lb_round_input made of the input, or NULL to round it here */
    float *output;
    size_t output_rows;
} lb_gemm;

/* Products with one input, format and group size can share its rounding. These two read no weights. */
size_t lb_rounded_bytes(const lb_gemm *);
void lb_round_input(const lb_gemm *, uint8_t *out, lb_threads);

/* False when memory runs out. */
bool lb_multiply(const lb_gemm *, lb_threads);
