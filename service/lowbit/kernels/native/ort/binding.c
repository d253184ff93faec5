#include "ort/binding.h"

#include <stdarg.h>
#include <stdio.h>

lb_ort_functions lb_ort;

ort_status *lb_refuse(const char *format, ...) {
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return lb_ort.CreateStatus(LB_ORT_INVALID_ARGUMENT, message);
}

ort_status *lb_out_of_memory(void) { return lb_ort.CreateStatus(LB_ORT_FAIL, "Failed to allocate memory"); }

static bool succeeded(ort_status *status) {
    if (status) lb_ort.ReleaseStatus(status);
    return !status;
}

int64_t lb_int_attribute(const ort_node *node, const char *name, int64_t fallback) {
    int64_t value;
    return succeeded(lb_ort.KernelInfoGetAttribute_int64(node, name, &value)) ? value : fallback;
}

float lb_float_attribute(const ort_node *node, const char *name, float fallback) {
    float value;
    return succeeded(lb_ort.KernelInfoGetAttribute_float(node, name, &value)) ? value : fallback;
}

ort_status *lb_sizes_attribute(const ort_node *node, const char *name, size_t count, size_t least,
                               size_t *out) {
    int64_t values[LB_MAX_RANK];
    size_t found = LB_MAX_RANK;
    LB_TRY(lb_ort.KernelInfoGetAttributeArray_int64(node, name, values, &found));
    if (found != count) return lb_refuse("%s must have %zu values", name, count);
    for (size_t i = 0; i < count; i++) {
        if (values[i] < (int64_t)least || values[i] > 1 << 20) return lb_refuse("%s is out of range", name);
        out[i] = (size_t)values[i];
    }
    return NULL;
}

/* Leaves `text` as it is if the node has no such attribute. */
static ort_status *text_attribute(const ort_node *node, const char *name, char text[static 32]) {
    size_t size = 0;
    if (!succeeded(lb_ort.KernelInfoGetAttribute_string(node, name, NULL, &size))) return NULL;
    return lb_ort.KernelInfoGetAttribute_string(node, name, text, &(size_t){32});
}

ort_status *lb_choice_attribute(const ort_node *node, const char *name, const char *const *choices,
                                int *out) {
    char text[32];
    LB_TRY(text_attribute(node, name, strcpy(text, choices[0])));
    for (*out = 0; choices[*out]; ++*out)
        if (!strcmp(text, choices[*out])) return NULL;
    return lb_refuse("unknown %s", name);
}

ort_status *lb_format_attribute(const ort_node *node, const lb_format **out) {
    char text[32] = "";
    LB_TRY(text_attribute(node, "format", text));
    return (*out = lb_find_format(text)) ? NULL : lb_refuse("unknown format");
}

ort_status *lb_describe_weights(const ort_node *node, lb_weights *out) {
    const lb_format *format;
    LB_TRY(lb_format_attribute(node, &format));
    if (!lb_weights_init(out, format, lb_int_attribute(node, "columns", 0),
                         lb_int_attribute(node, "depth", 0), lb_int_attribute(node, "group_size", 0)))
        return lb_refuse("the weight's shape or group size is not valid");
    return NULL;
}

ort_status *lb_attach_weights(lb_weights *weights, const lb_tensor *bytes) {
    size_t expected;
    if (__builtin_mul_overflow(lb_panel_count(weights), weights->panel_bytes, &expected))
        return lb_refuse("the weight's shape is too large");
    if (bytes->size != expected)
        return lb_refuse("the weight has %zu bytes, but its shape needs %zu", bytes->size, expected);
    if ((uintptr_t)bytes->data % sizeof(float)) return lb_refuse("the weight is not aligned");
    weights->data = bytes->data;
    return NULL;
}

void lb_extend_rank(lb_tensor *tensor, size_t rank) {
    const size_t added = rank - tensor->rank;
    memmove(tensor->dims + added, tensor->dims, tensor->rank * sizeof *tensor->dims);
    for (size_t axis = 0; axis < added; axis++) tensor->dims[axis] = 1;
    tensor->rank = rank;
}

size_t lb_broadcast_stride(const lb_tensor *tensor, size_t axis) {
    size_t stride = tensor->dims[axis] != 1;
    while (++axis < tensor->rank) stride *= (size_t)tensor->dims[axis];
    return stride;
}

bool lb_broadcast(int64_t *size, int64_t other) {
    if (*size == 1) *size = other;
    return other == 1 || other == *size;
}

static void count_elements(lb_tensor *tensor) {
    tensor->size = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->size *= (size_t)tensor->dims[axis];
}

ort_status *lb_read_input(ort_context *context, size_t index, lb_tensor *out) {
    const ort_value *value = NULL;
    size_t count;
    LB_TRY(lb_ort.KernelContext_GetInputCount(context, &count));
    if (index < count) LB_TRY(lb_ort.KernelContext_GetInput(context, index, &value));
    out->present = value != NULL;
    out->data = NULL;
    out->rank = out->size = 0;
    if (!value) return NULL;

    ort_shape *shape;
    LB_TRY(lb_ort.GetTensorTypeAndShape(value, &shape));
    ort_status *status = lb_ort.GetDimensionsCount(shape, &out->rank);
    if (!status && out->rank >= LB_MAX_RANK) status = lb_refuse("an input has too many dimensions");
    if (!status) status = lb_ort.GetDimensions(shape, out->dims, out->rank);
    lb_ort.ReleaseTensorTypeAndShapeInfo(shape);
    LB_TRY(status);
    count_elements(out);
    return lb_ort.GetTensorMutableData(value, &out->data);
}

ort_status *lb_allocate_output(ort_context *context, lb_tensor *tensor) {
    ort_value *value;
    LB_TRY(lb_ort.KernelContext_GetOutput(context, 0, tensor->dims, tensor->rank, &value));
    count_elements(tensor);
    return lb_ort.GetTensorMutableData(value, &tensor->data);
}

static void run_on_pool(void *context, lb_task task, size_t count, void *argument) {
    if (count > 1 && succeeded(lb_ort.KernelContext_ParallelFor(context, task, count, 0, argument))) return;
    lb_one_thread.run(NULL, task, count, argument);
}

lb_threads lb_context_threads(ort_context *context) { return lb_pool_or((lb_threads){run_on_pool, context}); }
