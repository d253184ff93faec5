/* GEMM: the product of float rows and a compressed matrix, behind both MatMul and Conv.
 *
 * A convolution over channels-last images is a sum, over the taps of its window, of products with shifted
 * rows. A matrix product is the case of one tap. On one instruction set, results are
 * bit-identical at any batch size and thread count. */
#pragma once

#include "isa/isa.h"
#include "thread_pool.h"

typedef struct {
    lb_weights weights;
    lb_row_kind kind;
    lb_activation activation;
    const lb_window *window; /* NULL for a matrix product */
    const float *input;
    size_t input_rows, input_width, input_stride;
    const float *bias, *residual; /* each may be NULL */
    const uint8_t *rounded;       /* what lb_round_input made of the input, or NULL to round it here */
    float *output;
    size_t output_rows;
    size_t first_column, end_column; /* those to compute. Output rows have room for all. */
} lb_gemm;

/* Products with one input, format and group size can share its rounding. These two read no weights. */
size_t lb_rounded_bytes(const lb_gemm *);
void lb_round_input(const lb_gemm *, uint8_t *out, lb_threads);

/* False when memory runs out. With several taps, input_width must be a multiple of lb_depth_alignment. */
bool lb_multiply(const lb_gemm *, lb_threads);
