/* The part of ONNX Runtime's C API that our operators use.
 *
 * The wheel ships no headers. The API is an append-only table of function pointers, so we declare the
 * entries that we call, at their slots. `make test-native` compares them with the real header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { LB_ORT_API_VERSION = 17 };
enum { LB_ORT_FAIL = 1, LB_ORT_INVALID_ARGUMENT = 2 };
enum { LB_ORT_FLOAT = 1, LB_ORT_UINT8 = 2, LB_ORT_INT64 = 7 };
enum { LB_ORT_REQUIRED = 0, LB_ORT_OPTIONAL = 1 };

typedef struct ort_status ort_status; /* NULL is success */
typedef struct ort_domain ort_domain;
typedef struct ort_options ort_options;
typedef struct ort_node ort_node;
typedef struct ort_context ort_context;
typedef struct ort_value ort_value;
typedef struct ort_shape ort_shape;
typedef struct ort_op ort_op;

/* X(slot, result, name, parameters) */
#define LB_ORT_FUNCTIONS(X)                                                                                \
    X(0, ort_status *, CreateStatus, (int, const char *))                                                  \
    X(26, ort_status *, CreateCustomOpDomain, (const char *, ort_domain **))                               \
    X(27, ort_status *, CustomOpDomain_Add, (ort_domain *, const ort_op *))                                \
    X(28, ort_status *, AddCustomOpDomain, (ort_options *, ort_domain *))                                  \
    X(51, ort_status *, GetTensorMutableData, (const ort_value *, void **))                                \
    X(61, ort_status *, GetDimensionsCount, (const ort_shape *, size_t *))                                 \
    X(62, ort_status *, GetDimensions, (const ort_shape *, int64_t *, size_t))                             \
    X(65, ort_status *, GetTensorTypeAndShape, (const ort_value *, ort_shape **))                          \
    X(85, ort_status *, KernelInfoGetAttribute_float, (const ort_node *, const char *, float *))           \
    X(86, ort_status *, KernelInfoGetAttribute_int64, (const ort_node *, const char *, int64_t *))         \
    X(87, ort_status *, KernelInfoGetAttribute_string, (const ort_node *, const char *, char *, size_t *)) \
    X(88, ort_status *, KernelContext_GetInputCount, (const ort_context *, size_t *))                      \
    X(90, ort_status *, KernelContext_GetInput, (const ort_context *, size_t, const ort_value **))         \
    X(91, ort_status *, KernelContext_GetOutput,                                                           \
      (ort_context *, size_t, const int64_t *, size_t, ort_value **))                                      \
    X(93, void, ReleaseStatus, (ort_status *))                                                             \
    X(99, void, ReleaseTensorTypeAndShapeInfo, (ort_shape *))                                              \
    X(163, ort_status *, KernelInfoGetAttributeArray_int64,                                                \
      (const ort_node *, const char *, int64_t *, size_t *))                                               \
    X(274, ort_status *, KernelContext_ParallelFor,                                                        \
      (const ort_context *, void (*)(void *, size_t), size_t, size_t, void *))

typedef void (*ort_slot)(void);

typedef struct {
    const ort_slot *(*GetApi)(uint32_t version);
} ort_api_base;

struct ort_op {
    uint32_t version;
    ort_slot CreateKernel;
    const char *(*GetName)(const ort_op *);
    const char *(*GetExecutionProviderType)(const ort_op *);
    int (*GetInputType)(const ort_op *, size_t);
    size_t (*GetInputTypeCount)(const ort_op *);
    int (*GetOutputType)(const ort_op *, size_t);
    size_t (*GetOutputTypeCount)(const ort_op *);
    ort_slot KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const ort_op *, size_t);
    int (*GetOutputCharacteristic)(const ort_op *, size_t);
    int (*GetInputMemoryType)(const ort_op *, size_t);
    ort_slot GetVariadicInputMinArity, GetVariadicInputHomogeneity;
    ort_slot GetVariadicOutputMinArity, GetVariadicOutputHomogeneity;
    ort_status *(*CreateKernelV2)(const ort_op *, const void *api, const ort_node *, void **kernel);
    ort_status *(*KernelComputeV2)(void *kernel, ort_context *);
    ort_slot InferOutputShapeFn, GetStartVersion, GetEndVersion;
};
