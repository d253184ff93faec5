/* Mul(a, b) multiplies two channels-last images, which broadcast against each other. Squeeze-and-excite does
 * that with one value for each channel, in runs too short for ONNX Runtime's own operator to be quick. */
#include "ort/binding.h"

enum { TASK_VALUES = 1 << 15 };

typedef struct {
    const float *inputs[2];
    size_t strides[2][4], rows, task_rows;
    lb_tensor y;
} job;

/* A row is one row of one image. */
static void multiply_rows(void *argument, size_t task) {
    const job *self = argument;
    const size_t height = (size_t)self->y.dims[1], width = (size_t)self->y.dims[2],
                 channels = (size_t)self->y.dims[3];
    const size_t *const of_a = self->strides[0], *const of_b = self->strides[1];
    for (size_t row = task * self->task_rows; row < lb_min((task + 1) * self->task_rows, self->rows); row++) {
        const float *a = self->inputs[0] + row / height * of_a[0] + row % height * of_a[1];
        const float *b = self->inputs[1] + row / height * of_b[0] + row % height * of_b[1];
        float *restrict y = (float *)self->y.data + row * width * channels;
        for (size_t x = 0; x < width; x++, a += of_a[2], b += of_b[2], y += channels)
            if (of_a[3] && of_b[3])
                for (size_t k = 0; k < channels; k++) y[k] = a[k] * b[k];
            else
                for (size_t k = 0; k < channels; k++) y[k] = a[k * of_a[3]] * b[k * of_b[3]];
    }
}

static ort_status *create(const ort_node *node, void *kernel) { return (void)node, (void)kernel, NULL; }

static ort_status *compute(const void *kernel, ort_context *context, const lb_tensor *inputs) {
    (void)kernel;
    if (inputs[0].rank != 4 || inputs[1].rank != 4) return lb_refuse("images have 4 dimensions");
    job self = {.inputs = {inputs[0].data, inputs[1].data}, .y = inputs[0]};
    for (size_t axis = 0; axis < 4; axis++) {
        if (!lb_broadcast(&self.y.dims[axis], inputs[1].dims[axis]))
            return lb_refuse("the shapes of the images to multiply do not agree");
        for (size_t i = 0; i < 2; i++) self.strides[i][axis] = lb_broadcast_stride(&inputs[i], axis);
    }
    LB_TRY(lb_allocate_output(context, &self.y));
    if (!self.y.size) return NULL;
    self.rows = (size_t)(self.y.dims[0] * self.y.dims[1]);
    self.task_rows = lb_ceil_div(TASK_VALUES, self.y.size / self.rows);
    lb_threads threads = lb_context_threads(context);
    threads.run(threads.pool, multiply_rows, lb_ceil_div(self.rows, self.task_rows), &self);
    return NULL;
}

const lb_operator lb_mul = {"Mul", 2, 2, {LB_ORT_FLOAT, LB_ORT_FLOAT}, LB_ORT_FLOAT, 0, create, compute};
