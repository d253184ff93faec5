/* MatMul and Conv: activation(x * weights + bias + residual), with inputs in that order.
 *
 * Products that share an input can take RoundRows(x) last, and so round it once between them. Those bytes
 * differ between instruction sets, and are never stored. */
#include "gemm/convolution.h"
#include "ops/window.h"

enum { X, WEIGHTS, BIAS, RESIDUAL, ROUNDED };

typedef struct {
    lb_gemm product;
    lb_window_attributes attributes;
    size_t groups;
} kernel;

static ort_status *create_matmul(const ort_node *node, void *out) {
    static const char *const activations[] = {"none",    "relu",       "gelu",         "gelu_tanh", "silu",
                                              "sigmoid", "hard_swish", "hard_sigmoid", "clip",      NULL};
    lb_gemm *product = &((kernel *)out)->product;
    int activation;
    LB_TRY(lb_choice_attribute(node, "activation", activations, &activation));
    product->activation =
        (lb_activation){(lb_activation_kind)activation, lb_float_attribute(node, "alpha", 0.0f),
                        lb_float_attribute(node, "beta", 0.0f)};
    LB_TRY(lb_describe_weights(node, &product->weights));
    const lb_format *format = product->weights.format;
    const bool integers = !lb_int_attribute(node, "exact", 0) &&
                          (!format->integers_on_request || lb_int_attribute(node, "integers", 0));
    product->kind = integers ? format->fastest_rows : LB_FLOAT_ROWS;
    product->input_width = product->input_stride = product->weights.depth;
    product->end_column = product->weights.columns;
    return NULL;
}

static ort_status *create_conv(const ort_node *node, void *out) {
    kernel *self = out;
    LB_TRY(create_matmul(node, out));
    LB_TRY(lb_read_window(node, &self->attributes));
    const lb_weights *weights = &self->product.weights;
    const size_t taps = lb_taps(&self->attributes.window);
    const int64_t groups = lb_int_attribute(node, "group", 1);
    if (weights->depth % taps) return lb_refuse("the weight's depth does not divide among the window's taps");
    if (groups < 1 || weights->columns % (size_t)groups)
        return lb_refuse("the weight's columns do not divide among the groups");
    self->groups = (size_t)groups;
    self->product.input_width = weights->depth / taps;
    self->product.input_stride = self->product.input_width * self->groups;
    return NULL;
}

static ort_status *attach_input(lb_gemm *product, const lb_tensor *x) {
    if (!x->rank || (size_t)x->dims[x->rank - 1] != product->input_stride)
        return lb_refuse("the input has %lld features, but the weight takes %zu",
                         x->rank ? (long long)x->dims[x->rank - 1] : 0, product->input_stride);
    product->input = x->data;
    product->input_rows = x->size / product->input_stride;
    return NULL;
}

static ort_status *compute_round_rows(const void *self, ort_context *context, const lb_tensor *inputs) {
    lb_gemm product = ((const kernel *)self)->product;
    LB_TRY(attach_input(&product, &inputs[X]));
    lb_tensor y = {.rank = 1, .dims = {(int64_t)lb_rounded_bytes(&product)}};
    LB_TRY(lb_allocate_output(context, &y));
    lb_round_input(&product, y.data, lb_context_threads(context));
    return NULL;
}

/* Checks and attaches the inputs, and allocates the output. `y` has the output's shape but for its last axis.
 */
static ort_status *prepare(lb_gemm *product, ort_context *context, const lb_tensor *inputs, lb_tensor y) {
    const lb_tensor *residual = &inputs[RESIDUAL], *rounded = &inputs[ROUNDED];
    LB_TRY(attach_input(product, &inputs[X]));
    if (rounded->present &&
        (rounded->size != lb_rounded_bytes(product) || (uintptr_t)rounded->data % sizeof(float)))
        return lb_refuse("the rounded rows are not those of the input");
    LB_TRY(lb_attach_weights(&product->weights, &inputs[WEIGHTS]));
    y.dims[y.rank - 1] = (int64_t)product->weights.columns;
    if (inputs[BIAS].present && inputs[BIAS].size != product->weights.columns)
        return lb_refuse("the bias must have one value for each output feature");
    if (residual->present &&
        (residual->rank != y.rank || memcmp(residual->dims, y.dims, y.rank * sizeof *y.dims)))
        return lb_refuse("the tensor added to the product must have the product's shape");
    LB_TRY(lb_allocate_output(context, &y));
    product->bias = inputs[BIAS].data;
    product->residual = residual->data;
    product->output = y.data;
    product->output_rows = y.size / product->weights.columns;
    return NULL;
}

static ort_status *compute_matmul(const void *self, ort_context *context, const lb_tensor *inputs) {
    lb_gemm product = ((const kernel *)self)->product;
    LB_TRY(prepare(&product, context, inputs, inputs[X]));
    product.rounded = inputs[ROUNDED].data;
    return lb_multiply(&product, lb_context_threads(context)) ? NULL : lb_out_of_memory();
}

/* Images are channels-last: [batch, height, width, channels]. */
static ort_status *compute_conv(const void *shared, ort_context *context, const lb_tensor *inputs) {
    const kernel *self = shared;
    lb_gemm product = self->product;
    lb_tensor y = inputs[X];
    lb_window window;
    LB_TRY(lb_fit_window(&self->attributes, &y, &window));
    product.window = &window;
    LB_TRY(prepare(&product, context, inputs, y));
    return lb_convolve(&product, self->groups, lb_context_threads(context)) ? NULL : lb_out_of_memory();
}

#define INPUTS \
    2, 5, { LB_ORT_FLOAT, LB_ORT_UINT8, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_UINT8 }
const lb_operator lb_matmul = {"MatMul", INPUTS, LB_ORT_FLOAT, sizeof(kernel), create_matmul, compute_matmul};
const lb_operator lb_conv = {"Conv", INPUTS, LB_ORT_FLOAT, sizeof(kernel), create_conv, compute_conv};
const lb_operator lb_round_rows = {
    "RoundRows", 1, 1, {LB_ORT_FLOAT}, LB_ORT_UINT8, sizeof(kernel), create_matmul, compute_round_rows};
