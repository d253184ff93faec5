/* The kernels, which are written once over the primitives and compiled for each instruction set. */
#pragma once

#include "simd/attention.h"
#include "simd/channelwise.h"
#include "simd/decode.h"
#include "simd/epilogue.h"
#include "simd/layer_norm.h"
#include "simd/round.h"

const lb_isa ISA = {ISA_NAME,       TILE_PANELS,    round_rows, accumulate, decode_panel,
                    reduce_windows, apply_epilogue, round_fp8,  attend,     normalize};
