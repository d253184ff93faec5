/* MatMul and Conv: activation(x * weights + bias + residual), with inputs in that order.
 *
 * Products that share an input can take RoundRows(x) last, and so round it once between them. Those bytes
 * differ between instruction sets, and are never stored. */
#include "ort/binding.h"
#include "gemm/gemm.h"

enum { X, WEIGHTS, BIAS, RESIDUAL, ROUNDED };

typedef struct {
    lb_gemm product;
    lb_window window;
    size_t pads[4];
} kernel;

static ort_status *create_matmul(const ort_node *node, void *out) {
    static const char *const activations[] = {"none", "relu", "gelu", "gelu_tanh", NULL};
    lb_gemm *product = &((kernel *)out)->product;
    int activation;
    LB_TRY(lb_choice_attribute(node, "activation", activations, &activation));
    product->activation = (lb_activation)activation;
    product->exact = lb_int_attribute(node, "exact", 0) != 0;
    LB_TRY(lb_describe_weights(node, &product->weights));
    product->input_width = product->weights.depth;
    return NULL;
}

static ort_status *create_conv(const ort_node *node, void *out) {
    kernel *self = out;
    LB_TRY(create_matmul(node, out));
    LB_TRY(lb_sizes_attribute(node, "kernel_shape", 2, 1, self->window.kernel));
    LB_TRY(lb_sizes_attribute(node, "strides", 2, 1, self->window.strides));
    LB_TRY(lb_sizes_attribute(node, "dilations", 2, 1, self->window.dilations));
    LB_TRY(lb_sizes_attribute(node, "pads", 4, 0, self->pads));
    const lb_weights *weights = &self->product.weights;
    const size_t taps = self->window.kernel[0] * self->window.kernel[1];
    if (weights->depth % taps || (taps > 1 && weights->depth / taps % lb_depth_step(weights)))
        return lb_refuse("the weight's depth does not divide among the window's taps");
    self->product.input_width = weights->depth / taps;
    return NULL;
}

static ort_status *attach_input(lb_gemm *product, const lb_tensor *x) {
    if (!x->rank || (size_t)x->dims[x->rank - 1] != product->input_width)
        return lb_refuse("the input has %lld features, but the weight takes %zu",
                         x->rank ? (long long)x->dims[x->rank - 1] : 0, product->input_width);
    product->input = x->data;
    product->input_rows = x->size / product->input_width;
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

/* `y` has the output's shape but for its last axis. */
static ort_status *multiply(lb_gemm product, ort_context *context, const lb_tensor *inputs, lb_tensor y) {
    const lb_tensor *residual = &inputs[RESIDUAL], *rounded = &inputs[ROUNDED];
    LB_TRY(attach_input(&product, &inputs[X]));
    if (rounded->present &&
        (rounded->size != lb_rounded_bytes(&product) || (uintptr_t)rounded->data % sizeof(float)))
        return lb_refuse("the rounded rows are not those of the input");
    LB_TRY(lb_attach_weights(&product.weights, &inputs[WEIGHTS]));
    y.dims[y.rank - 1] = (int64_t)product.weights.columns;
    if (inputs[BIAS].present && inputs[BIAS].size != product.weights.columns)
        return lb_refuse("the bias must have one value for each output feature");
    if (residual->present &&
        (residual->rank != y.rank || memcmp(residual->dims, y.dims, y.rank * sizeof *y.dims)))
        return lb_refuse("the tensor added to the product must have the product's shape");
    LB_TRY(lb_allocate_output(context, &y));
    product.rounded = rounded->data;
    product.bias = inputs[BIAS].data;
    product.residual = residual->data;
    product.output = y.data;
    product.output_rows = y.size / product.weights.columns;
    return lb_multiply(&product, lb_context_threads(context)) ? NULL : lb_out_of_memory();
}

static ort_status *compute_matmul(const void *self, ort_context *context, const lb_tensor *inputs) {
    return multiply(((const kernel *)self)->product, context, inputs, inputs[X]);
}

/* Images are channels-last: [batch, height, width, channels]. */
static ort_status *compute_conv(const void *shared, ort_context *context, const lb_tensor *inputs) {
    kernel self = *(const kernel *)shared;
    lb_window *window = &self.window;
    lb_tensor y = inputs[X];
    if (y.rank != 4) return lb_refuse("a convolution's input must have 4 dimensions, not %zu", y.rank);
    for (size_t axis = 0; axis < 2; axis++) {
        window->input[axis] = (size_t)y.dims[1 + axis];
        window->pads_before[axis] = self.pads[axis];
        size_t padded = window->input[axis] + self.pads[axis] + self.pads[2 + axis];
        size_t span = (window->kernel[axis] - 1) * window->dilations[axis] + 1;
        if (padded < span) return lb_refuse("the image is smaller than the convolution's window");
        window->output[axis] = (padded - span) / window->strides[axis] + 1;
        y.dims[1 + axis] = (int64_t)window->output[axis];
    }
    self.product.window = window;
    return multiply(self.product, context, inputs, y);
}

#define INPUTS \
    2, 5, { LB_ORT_FLOAT, LB_ORT_UINT8, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_UINT8 }
const lb_operator lb_matmul = {"MatMul", INPUTS, LB_ORT_FLOAT, sizeof(kernel), create_matmul, compute_matmul};
const lb_operator lb_conv = {"Conv", INPUTS, LB_ORT_FLOAT, sizeof(kernel), create_conv, compute_conv};
const lb_operator lb_round_rows = {
    "RoundRows", 1, 1, {LB_ORT_FLOAT}, LB_ORT_UINT8, sizeof(kernel), create_matmul, compute_round_rows};
