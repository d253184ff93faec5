/* Stands in for ONNX Runtime, so that our operators run under sanitizers and emulators. It runs one node for
 * each request on its standard input; host.py has the other half of the protocol.
 *
 * Each tensor is an allocation of its exact size, where ONNX Runtime's arena would hide a stray access. */
#include <stdio.h>
#include <stdlib.h>

#include "isa/isa.h"
#include "ort/binding.h"

ort_status *RegisterCustomOps(ort_options *, const ort_api_base *);
void lowbit_use_helpers(size_t count);

#ifdef ONLY_ISA
extern const lb_isa ONLY_ISA;
const lb_isa *lb_active_isa(void) { return &ONLY_ISA; }
#endif

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST = 64, UNWRITTEN = 0x7f }; /* four such bytes are a float near 3e38 */

/* Every message is a run of these: a 64-bit size, then the bytes. */
typedef struct {
    size_t size;
    char *bytes;
} field;

struct ort_value {
    field dims, data;
};

struct ort_node {
    size_t count;
    field names[MOST], values[MOST];
};

struct ort_context {
    size_t count, output_item_bytes;
    bool present[MOST];
    ort_value inputs[MOST], output;
};

static size_t read_number(void) {
    size_t number;
    if (!fread(&number, sizeof number, 1, stdin)) exit(0);
    return number;
}

static field read_field(void) {
    const size_t size = read_number();
    const field result = {size, malloc(size)};
    if (fread(result.bytes, 1, size, stdin) != size) abort();
    return result;
}

static void write_field(const void *bytes, size_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    if (size) fwrite(bytes, 1, size, stdout);
    fflush(stdout);
}

static void write_text(const char *text) { write_field(text, strlen(text)); }

static const ort_op *operators[MOST];
static size_t operator_count;

static ort_status *CreateStatus(int code, const char *message) { return (ort_status *)strdup(message); }
static void ReleaseStatus(ort_status *status) { free(status); }
static ort_status *CreateCustomOpDomain(const char *name, ort_domain **out) { return *out = NULL, NULL; }
static ort_status *AddCustomOpDomain(ort_options *options, ort_domain *domain) { return NULL; }
static ort_status *CustomOpDomain_Add(ort_domain *domain, const ort_op *op) {
    return operators[operator_count++] = op, NULL;
}

/* Copies an attribute to `out`, unless that is NULL. `*count` is the room there, and then the items found. */
static ort_status *attribute(const ort_node *node, const char *name, void *out, size_t item, size_t *count) {
    for (size_t i = 0; i < node->count; i++) {
        if (strcmp(node->names[i].bytes, name)) continue;
        if (out && node->values[i].size > *count * item) return CreateStatus(0, "the attribute is too long");
        if (out) memcpy(out, node->values[i].bytes, node->values[i].size);
        return *count = node->values[i].size / item, NULL;
    }
    return CreateStatus(0, "no such attribute");
}
static ort_status *KernelInfoGetAttribute_float(const ort_node *node, const char *name, float *out) {
    return attribute(node, name, out, sizeof *out, &(size_t){1});
}
static ort_status *KernelInfoGetAttribute_int64(const ort_node *node, const char *name, int64_t *out) {
    return attribute(node, name, out, sizeof *out, &(size_t){1});
}
static ort_status *KernelInfoGetAttribute_string(const ort_node *node, const char *name, char *out,
                                                 size_t *count) {
    return attribute(node, name, out, sizeof *out, count);
}
static ort_status *KernelInfoGetAttributeArray_int64(const ort_node *node, const char *name, int64_t *out,
                                                     size_t *count) {
    return attribute(node, name, out, sizeof *out, count);
}

static ort_status *GetTensorMutableData(const ort_value *value, void **out) {
    return *out = value->data.size ? value->data.bytes : NULL, NULL;
}
static ort_status *GetTensorTypeAndShape(const ort_value *value, ort_shape **out) {
    return *out = (ort_shape *)&value->dims, NULL;
}
static void ReleaseTensorTypeAndShapeInfo(ort_shape *shape) {}
static ort_status *GetDimensionsCount(const ort_shape *shape, size_t *out) {
    return *out = ((const field *)shape)->size / sizeof(int64_t), NULL;
}
static ort_status *GetDimensions(const ort_shape *shape, int64_t *out, size_t rank) {
    return memcpy(out, ((const field *)shape)->bytes, rank * sizeof *out), NULL;
}

static ort_status *KernelContext_GetInputCount(const ort_context *context, size_t *out) {
    return *out = context->count, NULL;
}
static ort_status *KernelContext_GetInput(const ort_context *context, size_t index, const ort_value **out) {
    return *out = context->present[index] ? &context->inputs[index] : NULL, NULL;
}
static ort_status *KernelContext_GetOutput(ort_context *context, size_t index, const int64_t *dims,
                                           size_t rank, ort_value **out) {
    size_t size = context->output_item_bytes;
    for (size_t axis = 0; axis < rank; axis++) size *= (size_t)dims[axis];
    context->output.dims = (field){rank * sizeof *dims, malloc(rank * sizeof *dims)};
    memcpy(context->output.dims.bytes, dims, rank * sizeof *dims);
    context->output.data = (field){size, memset(malloc(size), UNWRITTEN, size)};
    return *out = &context->output, NULL;
}

/* Backwards, since tasks must not depend on their order. */
static ort_status *KernelContext_ParallelFor(const ort_context *context, lb_task task, size_t count,
                                             size_t batches, void *argument) {
    while (count--) task(argument, count);
    return NULL;
}

static const ort_slot *get_api(uint32_t version) {
#define X(slot, result, name, parameters) [slot] = (ort_slot)name,
    static const ort_slot api[] = {LB_ORT_FUNCTIONS(X)};
    return api;
}

static void free_value(ort_value value) { free(value.dims.bytes), free(value.data.bytes); }

/* Answers with how it ended, then the output's shape or an error message, then the output. */
static void run_node(const ort_op *op, const ort_node *node, ort_context *context) {
    void *kernel = NULL;
    context->output_item_bytes = op->GetOutputType(op, 0) == LB_ORT_FLOAT ? sizeof(float) : 1;
    ort_status *status = op->CreateKernelV2(op, NULL, node, &kernel);
    if (!status) status = op->KernelComputeV2(kernel, context);
    write_text(!kernel ? "bad node" : status ? "bad input" : context->output_item_bytes > 1 ? "f4" : "u1");
    status ? write_text((char *)status) : write_field(context->output.dims.bytes, context->output.dims.size);
    write_field(context->output.data.bytes, context->output.data.size);
    op->KernelDestroy(kernel);
    free(status), free_value(context->output);
}

int main(void) {
    RegisterCustomOps(NULL, &(ort_api_base){get_api});
    write_text(lb_active_isa()->name);
    for (;;) {
        const field name = read_field();
        const ort_op *const *op = operators;
        while (strcmp((*op)->GetName(*op), name.bytes)) op++;
        lowbit_use_helpers(read_number() - 1);
        ort_node node = {.count = read_number()};
        for (size_t i = 0; i < node.count; i++) node.names[i] = read_field(), node.values[i] = read_field();
        ort_context context = {.count = read_number()};
        for (size_t i = 0; i < context.count; i++)
            if ((context.present[i] = read_number()))
                context.inputs[i].dims = read_field(), context.inputs[i].data = read_field();

        run_node(*op, &node, &context);

        free(name.bytes);
        for (size_t i = 0; i < node.count; i++) free(node.names[i].bytes), free(node.values[i].bytes);
        for (size_t i = 0; i < context.count; i++) free_value(context.inputs[i]);
    }
}
