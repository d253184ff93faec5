/* Pack(x, lengths) drops the padding of [batch, longest, ...], whose first two axes may broadcast.
 * Unpack(x, lengths) puts it back as zeros. With no lengths, both copy x. */
#include "ops/sequences.h"

static ort_status *create(const ort_node *node, void *kernel) { return (void)node, (void)kernel, NULL; }

static ort_status *copy(ort_context *context, const lb_tensor *x) {
    lb_tensor y = *x;
    LB_TRY(lb_allocate_output(context, &y));
    if (y.size) memcpy(y.data, x->data, y.size * sizeof(float));
    return NULL;
}

static ort_status *pack(const void *kernel, ort_context *context, const lb_tensor *inputs) {
    (void)kernel;
    const lb_tensor *x = &inputs[0];
    lb_sequences s;
    LB_TRY(lb_read_sequences(&inputs[1], &s));
    if (!s.count) return copy(context, x);
    if (x->rank < 2 || !lb_spans(x, 0, s.count) || !lb_spans(x, 1, s.longest))
        return lb_refuse("the tensor to pack does not hold the padded sequences");
    lb_tensor y = *x;
    y.dims[0] = 1, y.dims[1] = s.tokens;
    LB_TRY(lb_allocate_output(context, &y));
    const size_t width = y.size / (size_t)s.tokens, sequence_stride = lb_broadcast_stride(x, 0),
                 token_stride = lb_broadcast_stride(x, 1);
    float *out = y.data;
    for (size_t i = 0; width && i < (size_t)s.count; i++)
        for (size_t t = 0; t < (size_t)s.lengths[i]; t++, out += width)
            memcpy(out, (const float *)x->data + i * sequence_stride + t * token_stride,
                   width * sizeof(float));
    return NULL;
}

static ort_status *unpack(const void *kernel, ort_context *context, const lb_tensor *inputs) {
    (void)kernel;
    const lb_tensor *x = &inputs[0];
    lb_sequences s;
    LB_TRY(lb_read_sequences(&inputs[1], &s));
    if (!s.count) return copy(context, x);
    if (!lb_is_packed(x, &s)) return lb_refuse("the tensor to unpack does not hold the packed sequences");
    lb_tensor y = *x;
    y.dims[0] = s.count, y.dims[1] = s.longest;
    LB_TRY(lb_allocate_output(context, &y));
    const size_t token_bytes = x->size / (size_t)s.tokens * sizeof(float),
                 row_bytes = (size_t)s.longest * token_bytes;
    const uint8_t *in = x->data;
    uint8_t *out = y.data;
    for (size_t i = 0; token_bytes && i < (size_t)s.count; i++, out += row_bytes) {
        const size_t bytes = (size_t)s.lengths[i] * token_bytes;
        memcpy(out, in, bytes);
        memset(out + bytes, 0, row_bytes - bytes);
        in += bytes;
    }
    return NULL;
}

const lb_operator lb_pack = {"Pack", 2, 2, {LB_ORT_FLOAT, LB_ORT_INT64}, LB_ORT_FLOAT, 0, create, pack};
const lb_operator lb_unpack = {"Unpack", 2, 2, {LB_ORT_FLOAT, LB_ORT_INT64}, LB_ORT_FLOAT, 0, create, unpack};
