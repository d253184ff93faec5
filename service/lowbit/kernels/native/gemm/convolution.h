/* Convolution and pooling over channels-last images. */
#pragma once

#include "gemm/gemm.h"

/* Any convolution. The product's input_width is the channels of one of its `groups`. False when memory runs
 * out. */
bool lb_convolve(const lb_gemm *, size_t groups, lb_threads);

void lb_reduce_windows(const lb_channelwise *, size_t images, lb_threads);
