/* RoundFp8(x) is from_fp8(to_fp8(x, log2_scale), -log2_scale), saturating, in float32. */
#include "ort/binding.h"
#include "isa/isa.h"

static ort_status *create(const ort_node *node, void *out) {
    const lb_format *format;
    LB_TRY(lb_format_attribute(node, &format));
    int64_t log2_scale = lb_int_attribute(node, "log2_scale", 0);
    if (!format->fp8.mantissa_bits || log2_scale < -32 || log2_scale > 31)
        return lb_refuse("RoundFp8 needs an fp8 format and a log2_scale from -32 to 31");
    lb_fp8_grid *grid = out;
    *grid = format->fp8;
    grid->smallest_normal *= lb_power_of_two((int)-log2_scale);
    grid->largest *= lb_power_of_two((int)-log2_scale);
    return NULL;
}

static ort_status *compute(const void *grid, ort_context *context, const lb_tensor *inputs) {
    lb_tensor y = inputs[0];
    LB_TRY(lb_allocate_output(context, &y));
    lb_active_isa()->round_fp8(grid, inputs[0].data, y.size, y.data);
    return NULL;
}

const lb_operator lb_round_fp8 = {"RoundFp8",          1,      1,      {LB_ORT_FLOAT}, LB_ORT_FLOAT,
                                  sizeof(lb_fp8_grid), create, compute};
