/* Attention(query, key, value, mask?, lengths?) is softmax(scale * query * key' + mask) * value for each
 * head.
 *
 * The first three and the output are [batch, length, heads, size], and the mask is [batch, heads, queries,
 * keys]. Axes of one element broadcast. With nan_to_zero, a query whose softmax is NaN attends to nothing.
 *
 * With lengths, the first three and the output are packed, and each sequence attends only to itself. The mask
 * is still that of the padded sequences. */
#include <stdatomic.h>

#include "isa/isa.h"
#include "ops/sequences.h"

enum { QUERY, KEY, VALUE, MASK, LENGTHS };
enum { BATCH, LENGTH, HEADS, SIZE };

typedef struct {
    lb_head first;
    lb_tensor inputs[4], y;
    lb_sequences sequences;
    atomic_bool out_of_memory;
} job;

static const float *head_of(const lb_tensor *tensor, size_t heads_axis, size_t batch, size_t head) {
    if (!tensor->size) return NULL;
    return (const float *)tensor->data + batch * lb_broadcast_stride(tensor, BATCH) +
           head * lb_broadcast_stride(tensor, heads_axis);
}

static void keep_to_sequence(const lb_sequences *sequences, size_t index, lb_head *head) {
    size_t start = 0;
    for (size_t i = 0; i < index; i++) start += (size_t)sequences->lengths[i];
    head->queries = head->keys = (size_t)sequences->lengths[index];
    head->query += start * head->query_stride;
    head->key += start * head->key_stride;
    head->value += start * head->value_stride;
    head->output += start * head->output_stride;
}

/* These two check the shapes along the batch and the length, and widen the output's to match. */
static bool lengths_agree(job *self) {
    const lb_tensor *key = &self->inputs[KEY], *mask = &self->inputs[MASK];
    bool agree = key->dims[LENGTH] == self->inputs[VALUE].dims[LENGTH] &&
                 lb_spans(mask, 3, key->dims[LENGTH]) && lb_broadcast(&self->y.dims[LENGTH], mask->dims[2]);
    for (size_t i = KEY; i <= MASK; i++)
        agree = agree && lb_broadcast(&self->y.dims[BATCH], self->inputs[i].dims[BATCH]);
    return agree;
}

static bool packed_lengths_agree(const job *self) {
    const lb_sequences *s = &self->sequences;
    const lb_tensor *mask = &self->inputs[MASK];
    bool agree =
        lb_spans(mask, BATCH, s->count) && lb_spans(mask, 2, s->longest) && lb_spans(mask, 3, s->longest);
    for (size_t i = QUERY; i <= VALUE; i++)
        agree = agree && self->inputs[i].size && lb_is_packed(&self->inputs[i], s);
    return agree;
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
    if (self->sequences.count) keep_to_sequence(&self->sequences, batch, &head);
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
    LB_TRY(lb_read_sequences(&inputs[LENGTHS], &self.sequences));
    bool agree = query->dims[SIZE] == key->dims[SIZE] &&
                 (self.sequences.count ? packed_lengths_agree(&self) : lengths_agree(&self));
    for (size_t i = KEY; i <= MASK; i++)
        agree = agree && lb_broadcast(&y->dims[HEADS], self.inputs[i].dims[i == MASK ? 1 : HEADS]);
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
    const int64_t batch = self.sequences.count ? self.sequences.count : y->dims[BATCH];
    threads.run(threads.pool, attend_head, (size_t)(batch * y->dims[HEADS]), &self);
    return self.out_of_memory ? lb_out_of_memory() : NULL;
}

const lb_operator lb_attention = {"Attention",
                                  3,
                                  5,
                                  {LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_FLOAT, LB_ORT_INT64},
                                  LB_ORT_FLOAT,
                                  sizeof(lb_head),
                                  create,
                                  compute};
