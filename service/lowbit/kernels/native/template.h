/* Everything that is written once and compiled for each instruction set.
 *
 * A file that includes this first defines ISA (the lb_isa to export), ISA_NAME, TILE_ROWS and TILE_PANELS
 * (the tile whose sums fit its registers), and these types and primitives, each 16 columns wide.
 * isa_portable.c defines what they mean.
 *
 *   floats  splat load store load_halves add sub mul divide fmadd lesser greater absolute nearest
 *           times_power_of_two largest_lane lane_total store_int8 store_int16
 *   line    64 bytes of integers: load_line store_line low_nibbles high_nibbles nibbles_as_floats
 *           int16_from_e4m3
 *   operand four bytes of a row: load_operand
 *   dot2    sums of int16 x int16, two depths at a step: dot2_begin dot2_add dot2_end
 *   dot4    sums of code x int8, four depths at a step: dot4_seed dot4_begin dot4_add dot4_end */
#pragma once

#include "template_accumulate.h"
#include "template_finish.h"
#include "template_round.h"

/* These build on those above. */
#include "template_attention.h"
#include "template_norm.h"

const lb_isa ISA = {ISA_NAME, TILE_PANELS, round_row, accumulate, finish, round_fp8, attend, normalise};
