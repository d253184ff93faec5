/* Pool(x) is the maximum or the mean of each window of channels-last images. With `whole_image`, there is one
 * window, which covers the image. */
#include "gemm/convolution.h"
#include "ops/window.h"

typedef struct {
    lb_window_attributes attributes;
    lb_reduction reduction;
    bool whole_image;
} kernel;

static ort_status *create(const ort_node *node, void *out) {
    static const char *const reductions[] = {"max", "mean", "mean_with_padding", NULL};
    kernel *self = out;
    int reduction;
    LB_TRY(lb_choice_attribute(node, "reduction", reductions, &reduction));
    self->reduction = (lb_reduction)(LB_MAXIMUM + reduction);
    self->attributes.may_overhang = true;
    self->whole_image = lb_int_attribute(node, "whole_image", 0) != 0;
    return self->whole_image ? NULL : lb_read_window(node, &self->attributes);
}

static ort_status *compute(const void *shared, ort_context *context, const lb_tensor *inputs) {
    kernel self = *(const kernel *)shared;
    lb_tensor y = inputs[0];
    if (self.whole_image && y.rank == 4) {
        if (!y.dims[1] || !y.dims[2]) return lb_refuse("the image to pool is empty");
        self.attributes.window = (lb_window){
            .kernel = {(size_t)y.dims[1], (size_t)y.dims[2]}, .strides = {1, 1}, .dilations = {1, 1}};
    }
    lb_channelwise pool = {.reduction = self.reduction, .input = y.data};
    LB_TRY(lb_fit_window(&self.attributes, &y, &pool.window));
    LB_TRY(lb_allocate_output(context, &y));
    pool.channels = (size_t)y.dims[3];
    pool.output = y.data;
    lb_reduce_windows(&pool, (size_t)y.dims[0], lb_context_threads(context));
    return NULL;
}

const lb_operator lb_pool = {"Pool", 1, 1, {LB_ORT_FLOAT}, LB_ORT_FLOAT, sizeof(kernel), create, compute};
