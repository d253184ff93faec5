/* LayerNorm(x, scale, bias?, residual?) normalizes x + residual along the last axis. The two broadcast
 * against each other along the other axes. */
#include "ort/binding.h"
#include "isa/isa.h"

enum { X, SCALE, BIAS, RESIDUAL };
enum { TASK_VALUES = 1 << 14 };

typedef struct {
    lb_norm first;
    lb_tensor x, residual, y;
    size_t rows, task_rows;
} job;

static const float *row_of(const job *self, const lb_tensor *tensor, size_t row) {
    if (!tensor->present) return NULL;
    if (tensor->size == self->y.size) return (const float *)tensor->data + row * self->first.size;
    size_t offset = 0;
    for (size_t axis = self->y.rank - 1; axis-- > 0; row /= (size_t)self->y.dims[axis])
        offset += row % (size_t)self->y.dims[axis] * lb_broadcast_stride(tensor, axis);
    return (const float *)tensor->data + offset;
}

static void normalize_rows(void *argument, size_t task) {
    const job *self = argument;
    const lb_isa *isa = lb_active_isa();
    lb_norm norm = self->first;
    for (size_t row = task * self->task_rows; row < lb_min((task + 1) * self->task_rows, self->rows); row++) {
        norm.x = row_of(self, &self->x, row);
        norm.residual = row_of(self, &self->residual, row);
        norm.output = (float *)self->y.data + row * norm.size;
        isa->normalize(&norm);
    }
}

static ort_status *create(const ort_node *node, void *out) {
    ((lb_norm *)out)->epsilon = lb_float_attribute(node, "epsilon", 1e-5f);
    return NULL;
}

static ort_status *compute(const void *kernel, ort_context *context, const lb_tensor *inputs) {
    job self = {.first = *(const lb_norm *)kernel, .x = inputs[X], .residual = inputs[RESIDUAL]};
    const size_t size = self.first.size = inputs[SCALE].size;
    const size_t rank = self.x.rank > self.residual.rank ? self.x.rank : self.residual.rank;
    lb_extend_rank(&self.x, rank);
    lb_extend_rank(&self.residual, rank);
    self.y = self.x;
    bool agree = rank && size && (size_t)self.x.dims[rank - 1] == size &&
                 (!inputs[BIAS].present || inputs[BIAS].size == size) &&
                 (!self.residual.present || (size_t)self.residual.dims[rank - 1] == size);
    for (size_t axis = 0; axis < rank; axis++)
        agree = agree && lb_broadcast(&self.y.dims[axis], self.residual.dims[axis]);
    if (!agree) return lb_refuse("the shapes of layer normalisation's inputs do not agree");
    LB_TRY(lb_allocate_output(context, &self.y));
    self.first.scale = inputs[SCALE].data;
    self.first.bias = inputs[BIAS].data;
    self.rows = self.y.size / size;
    self.task_rows = lb_ceil_div(TASK_VALUES, size);
    lb_threads threads = lb_context_threads(context);
    threads.run(threads.pool, normalize_rows, lb_ceil_div(self.rows, self.task_rows), &self);
    return NULL;
}

const lb_operator lb_layer_norm = {
    "LayerNorm",     2,      4,      {LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT}, LB_ORT_FLOAT,
    sizeof(lb_norm), create, compute};
