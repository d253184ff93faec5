/* What an operator needs from ONNX Runtime: attributes, tensors, threads and errors. */
#pragma once

#include "ort/api.h"
#include "thread_pool.h"
#include "formats.h"

#define LB_TRY(call)                  \
    do {                              \
        ort_status *status_ = (call); \
        if (status_) return status_;  \
    } while (0)

enum { LB_MAX_RANK = 32, LB_MAX_INPUTS = 6 };

typedef struct {
    void *data;
    bool present; /* false for an optional input that was left out */
    size_t rank, size;
    int64_t dims[LB_MAX_RANK];
} lb_tensor;

/* An operator with one output. `create` fills a zeroed kernel of `kernel_bytes`. */
typedef struct {
    const char *name;
    size_t required_inputs, inputs;
    int input_types[LB_MAX_INPUTS], output_type;
    size_t kernel_bytes;
    ort_status *(*create)(const ort_node *, void *kernel);
    ort_status *(*compute)(const void *kernel, ort_context *, const lb_tensor *inputs);
} lb_operator;

__attribute__((format(printf, 1, 2))) ort_status *lb_refuse(const char *format, ...);
ort_status *lb_out_of_memory(void);

int64_t lb_int_attribute(const ort_node *, const char *name, int64_t fallback);
float lb_float_attribute(const ort_node *, const char *name, float fallback);
/* Exactly `count` values, each in [least, 2^20]. */
ort_status *lb_sizes_attribute(const ort_node *, const char *name, size_t count, size_t least, size_t *out);
/* The position of a string attribute among the NULL-terminated `choices`; the first is the default. */
ort_status *lb_choice_attribute(const ort_node *, const char *name, const char *const *choices, int *out);
ort_status *lb_format_attribute(const ort_node *, const lb_format **out);

/* A weight's format and shape come from the node, and its bytes from an input, whose size must agree. */
ort_status *lb_describe_weights(const ort_node *, lb_weights *out);
ort_status *lb_attach_weights(lb_weights *, const lb_tensor *bytes);

/* Pads a tensor's shape with leading ones to `rank`, which must be at least its own. */
void lb_extend_rank(lb_tensor *, size_t rank);
/* The distance in elements along an axis, or 0 where the tensor has one element to broadcast. */
size_t lb_broadcast_stride(const lb_tensor *, size_t axis);
/* Widens `*size` to take in `other` as NumPy would; false if they disagree. */
bool lb_broadcast(int64_t *size, int64_t other);

/* Allocates the output for `tensor`'s rank and dims, and sets its data and size. */
ort_status *lb_allocate_output(ort_context *, lb_tensor *tensor);
lb_threads lb_context_threads(ort_context *);

/* For register.c */
typedef struct {
#define X(slot, result, name, parameters) result(*name) parameters;
    LB_ORT_FUNCTIONS(X)
#undef X
} lb_ort_functions;

extern lb_ort_functions lb_ort;
ort_status *lb_read_input(ort_context *, size_t index, lb_tensor *out);
