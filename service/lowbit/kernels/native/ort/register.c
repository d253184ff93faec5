/* The library's entry point: presents each lb_operator to ONNX Runtime in the domain ai.lowbit. */
#include <pthread.h>
#include <stdlib.h>

#include "ort/binding.h"
#include "isa/isa.h"

extern const lb_operator lb_matmul, lb_conv, lb_round_rows, lb_gather, lb_decode, lb_round_fp8, lb_attention,
    lb_layer_norm, lb_pool, lb_mul, lb_pack, lb_unpack;
static const lb_operator *const operators[] = {&lb_matmul, &lb_conv,      &lb_round_rows, &lb_gather,
                                               &lb_decode, &lb_round_fp8, &lb_attention,  &lb_layer_norm,
                                               &lb_pool,   &lb_mul,       &lb_pack,       &lb_unpack};
enum { OPERATOR_COUNT = sizeof operators / sizeof *operators };

typedef struct {
    ort_op base;
    const lb_operator *operator;
} adapter;

typedef struct {
    const lb_operator *operator;
    max_align_t kernel[];
} instance;

static const lb_operator *operator_of(const ort_op *op) { return ((const adapter *)op)->operator; }
static const char *name(const ort_op *op) { return operator_of(op)->name; }
static const char *provider(const ort_op *op) { return (void)op, "CPUExecutionProvider"; }
static size_t input_count(const ort_op *op) { return operator_of(op)->inputs; }
static int input_type(const ort_op *op, size_t index) { return operator_of(op)->input_types[index]; }
static int input_need(const ort_op *op, size_t index) {
    return index < operator_of(op)->required_inputs ? LB_ORT_REQUIRED : LB_ORT_OPTIONAL;
}
static int input_memory(const ort_op *op, size_t index) { return (void)op, (void)index, 0; }
static size_t output_count(const ort_op *op) { return (void)op, 1; }
static int output_type(const ort_op *op, size_t index) { return (void)index, operator_of(op)->output_type; }
static int output_need(const ort_op *op, size_t index) { return (void)op, (void)index, LB_ORT_REQUIRED; }

static ort_status *create(const ort_op *op, const void *api, const ort_node *node, void **out) {
    (void)api;
    if (!lb_active_isa()) return lb_refuse("LOWBIT_ISA names a path that this CPU cannot run");
    instance *self = calloc(1, sizeof *self + operator_of(op)->kernel_bytes);
    if (!self) return lb_out_of_memory();
    self->operator= operator_of(op);
    ort_status *status = self->operator->create(node, self->kernel);
    if (status)
        free(self);
    else
        *out = self;
    return status;
}

static ort_status *compute(void *kernel, ort_context *context) {
    const instance *self = kernel;
    lb_tensor inputs[LB_MAX_INPUTS];
    for (size_t index = 0; index < self->operator->inputs; index++)
        LB_TRY(lb_read_input(context, index, &inputs[index]));
    return self->operator->compute(self->kernel, context, inputs);
}

/* Sessions borrow the domain, so one is made for the life of the process. */
static ort_status *make_domain(const ort_slot *api, ort_domain **out) {
    static adapter adapters[OPERATOR_COUNT];
#define X(slot, result, function, parameters) lb_ort.function = (result(*) parameters)api[slot];
    LB_ORT_FUNCTIONS(X)
#undef X
    ort_domain *domain;
    LB_TRY(lb_ort.CreateCustomOpDomain("ai.lowbit", &domain));
    for (size_t index = 0; index < OPERATOR_COUNT; index++) {
        adapters[index].operator= operators[index];
        adapters[index].base = (ort_op){
            .version = LB_ORT_API_VERSION,
            .GetName = name,
            .GetExecutionProviderType = provider,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .KernelDestroy = free,
            .GetInputCharacteristic = input_need,
            .GetOutputCharacteristic = output_need,
            .GetInputMemoryType = input_memory,
            .CreateKernelV2 = create,
            .KernelComputeV2 = compute,
        };
        LB_TRY(lb_ort.CustomOpDomain_Add(domain, &adapters[index].base));
    }
    *out = domain;
    return NULL;
}

LB_EXPORT ort_status *RegisterCustomOps(ort_options *options, const ort_api_base *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static ort_domain *domain;
    pthread_mutex_lock(&lock);
    ort_status *status = domain ? NULL : make_domain(base->GetApi(LB_ORT_API_VERSION), &domain);
    pthread_mutex_unlock(&lock);
    return status ? status : lb_ort.AddCustomOpDomain(options, domain);
}
