/* Attention(query, key, value, mask?) is softmax(scale * query * key' + mask) * value for each head.
 *
 * The first three and the output are [batch, length, heads, size], and the mask is [batch, heads, queries,
 * keys]. Axes of one element broadcast. With nan_to_zero, a query whose softmax is NaN attends to nothing. */
#include <stdatomic.h>

#include "ort/binding.h"
#include "isa/isa.h"

enum { QUERY, KEY, VALUE, MASK };
enum { BATCH, LENGTH, HEADS, SIZE };

typedef struct {
    lb_head first;
    lb_tensor inputs[4], y;
    atomic_bool out_of_memory;
} job;

static const float *head_of(const lb_tensor *tensor, size_t heads_axis, size_t batch, size_t head) {
    if (!tensor->size) return NULL;
    return (const float *)tensor->data + batch * lb_broadcast_stride(tensor, BATCH) +
           head * lb_broadcast_stride(tensor, heads_axis);
}

static void attend_head(void *argument, size_t task) {
    job *self = argument;
    const size_t batch = task / (size_t)self->y.dims[HEADS], index = task % (size_t)self->y.dims[HEADS];
    lb_head head = self->first;
    head.query = head_of(&self->inputs[QUERY], HEADS, batch, index);
    head.key = head_of(&self->inputs[KEY], HEADS, batch, index);
    head.value = head_of(&self->inputs[VALUE], HEADS, batch, index);
    head.mask = head_of(&self->inputs[MASK], 1, batch, index);
    head.output = (float *)head_of(&self->y, HEADS, batch, index);
    if (!lb_active_isa()->attend(&head)) self->out_of_memory = true;
}

static ort_status *create(const ort_node *node, void *out) {
    lb_head *head = out;
    head->scale = lb_float_attribute(node, "scale", 1.0f);
    head->nan_to_zero = lb_int_attribute(node, "nan_to_zero", 0) != 0;
    return NULL;
}

static ort_status *compute(const void *kernel, ort_context *context, const lb_tensor *inputs) {
    job self = {.first = *(const lb_head *)kernel, .y = inputs[QUERY]};
    memcpy(self.inputs, inputs, sizeof self.inputs);
    const lb_tensor *query = &inputs[QUERY], *key = &inputs[KEY], *value = &inputs[VALUE];
    lb_tensor *mask = &self.inputs[MASK], *y = &self.y;
    if (query->rank != 4 || key->rank != 4 || value->rank != 4 || mask->rank > 4)
        return lb_refuse("attention takes tensors of 4 dimensions");
    lb_extend_rank(mask, 4);
    bool agree = query->dims[SIZE] == key->dims[SIZE] && key->dims[LENGTH] == value->dims[LENGTH] &&
                 (mask->dims[3] == 1 || mask->dims[3] == key->dims[LENGTH]) &&
                 lb_broadcast(&y->dims[LENGTH], mask->dims[2]);
    for (size_t i = KEY; i <= MASK; i++)
        agree = agree && lb_broadcast(&y->dims[BATCH], self.inputs[i].dims[BATCH]) &&
                lb_broadcast(&y->dims[HEADS], self.inputs[i].dims[i == MASK ? 1 : HEADS]);
    if (!agree) return lb_refuse("the shapes of attention's queries, keys, values and mask do not agree");
    y->dims[SIZE] = value->dims[SIZE];
    LB_TRY(lb_allocate_output(context, y));
    if (!y->size) return NULL;

    lb_head *head = &self.first;
    head->queries = (size_t)y->dims[LENGTH];
    head->keys = (size_t)key->dims[LENGTH];
    head->key_size = (size_t)key->dims[SIZE];
    head->value_size = (size_t)value->dims[SIZE];
    head->query_stride = lb_broadcast_stride(query, LENGTH);
    head->key_stride = lb_broadcast_stride(key, LENGTH);
    head->value_stride = lb_broadcast_stride(value, LENGTH);
    head->output_stride = lb_broadcast_stride(y, LENGTH);
    head->mask_strides[0] = lb_broadcast_stride(mask, 2);
    head->mask_strides[1] = lb_broadcast_stride(mask, 3);
    lb_threads threads = lb_context_threads(context);
    threads.run(threads.pool, attend_head, (size_t)(y->dims[BATCH] * y->dims[HEADS]), &self);
    return self.out_of_memory ? lb_out_of_memory() : NULL;
}

const lb_operator lb_attention = {
    "Attention",     3,      4,      {LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT}, LB_ORT_FLOAT,
    sizeof(lb_head), create, compute};
