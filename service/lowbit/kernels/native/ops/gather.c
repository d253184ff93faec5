/* Gather(weights, indices) reads rows of an embedding table, each a column of the compressed matrix, so a
 * table that is tied to an output layer is stored once. Decode(weights) reads them all, in order. */
#include "ort/binding.h"

enum { TASK_VALUES = 1 << 14 };

typedef struct {
    lb_weights weights;
    const int64_t *indices; /* NULL for all */
    size_t count, task_rows;
    float *output;
} lookup;

static void decode_rows(void *argument, size_t task) {
    const lookup *job = argument;
    for (size_t row = task * job->task_rows; row < lb_min((task + 1) * job->task_rows, job->count); row++) {
        int64_t index = job->indices ? job->indices[row] : (int64_t)row;
        if (index < 0) index += (int64_t)job->weights.columns;
        lb_decode_column(&job->weights, (size_t)index, job->output + row * job->weights.depth);
    }
}

static ort_status *look_up(const lb_weights *weights, ort_context *context, const lb_tensor *bytes,
                           const int64_t *indices, lb_tensor y) {
    lookup job = {*weights, indices, y.size, lb_ceil_div(TASK_VALUES, weights->depth), NULL};
    LB_TRY(lb_attach_weights(&job.weights, bytes));
    y.dims[y.rank++] = (int64_t)weights->depth;
    LB_TRY(lb_allocate_output(context, &y));
    job.output = y.data;
    lb_threads threads = lb_context_threads(context);
    threads.run(threads.pool, decode_rows, lb_ceil_div(job.count, job.task_rows), &job);
    return NULL;
}

static ort_status *create(const ort_node *node, void *out) { return lb_describe_weights(node, out); }

static ort_status *compute_gather(const void *self, ort_context *context, const lb_tensor *inputs) {
    const long long rows = (long long)((const lb_weights *)self)->columns;
    const int64_t *indices = inputs[1].data;
    for (size_t i = 0; i < inputs[1].size; i++)
        if (indices[i] < -rows || indices[i] >= rows)
            return lb_refuse("index %lld is out of range for a table of %lld rows", (long long)indices[i],
                             rows);
    return look_up(self, context, &inputs[0], indices, inputs[1]);
}

static ort_status *compute_decode(const void *self, ort_context *context, const lb_tensor *inputs) {
    const size_t rows = ((const lb_weights *)self)->columns;
    return look_up(self, context, &inputs[0], NULL,
                   (lb_tensor){.rank = 1, .size = rows, .dims = {(int64_t)rows}});
}

const lb_operator lb_gather = {
    "Gather", 2, 2, {LB_ORT_UINT8, LB_ORT_INT64}, LB_ORT_FLOAT, sizeof(lb_weights), create, compute_gather};
const lb_operator lb_decode = {"Decode",      1, 1, {LB_ORT_UINT8}, LB_ORT_FLOAT, sizeof(lb_weights), create,
                               compute_decode};
