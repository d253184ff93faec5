/* Packed sequences lie end to end, as [1, tokens, ...], and a tensor of lengths says where each one ends.
 * With no lengths, nothing is packed, and tensors are [batch, length, ...] as usual. */
#pragma once

#include "ort/binding.h"

typedef struct {
    const int64_t *lengths;
    int64_t count, longest, tokens;
} lb_sequences;

static inline ort_status *lb_read_sequences(const lb_tensor *lengths, lb_sequences *out) {
    *out = (lb_sequences){lengths->data, lengths->present ? (int64_t)lengths->size : 0, 0, 0};
    for (int64_t i = 0; i < out->count; i++) {
        const int64_t length = out->lengths[i];
        if (length < 1 || length > INT32_MAX - out->tokens)
            return lb_refuse("a sequence's length is out of range");
        out->longest = length > out->longest ? length : out->longest;
        out->tokens += length;
    }
    return NULL;
}

static inline bool lb_is_packed(const lb_tensor *x, const lb_sequences *sequences) {
    return x->rank >= 2 && x->dims[0] == 1 && x->dims[1] == sequences->tokens;
}

/* Whether an axis has `size` elements, or one to broadcast. */
static inline bool lb_spans(const lb_tensor *x, size_t axis, int64_t size) {
    return x->dims[axis] == size || x->dims[axis] == 1;
}
