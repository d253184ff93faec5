/* Compiles only if our declarations agree with ONNX Runtime's own header. */
#include <onnxruntime_c_api.h>

#include "ort/api.h"

#define X(slot, result, name, parameters) \
    _Static_assert(offsetof(OrtApi, name) == slot * sizeof(void *), #name);
LB_ORT_FUNCTIONS(X)

#define FIELD(name) _Static_assert(offsetof(OrtCustomOp, name) == offsetof(ort_op, name), #name)
FIELD(version);
FIELD(GetName);
FIELD(GetExecutionProviderType);
FIELD(GetInputType);
FIELD(GetInputTypeCount);
FIELD(GetOutputType);
FIELD(GetOutputTypeCount);
FIELD(KernelDestroy);
FIELD(GetInputCharacteristic);
FIELD(GetOutputCharacteristic);
FIELD(GetInputMemoryType);
FIELD(CreateKernelV2);
FIELD(KernelComputeV2);
FIELD(GetEndVersion);

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
SAME(offsetof(ort_api_base, GetApi), offsetof(OrtApiBase, GetApi));
SAME(LB_ORT_FAIL, ORT_FAIL);
SAME(LB_ORT_INVALID_ARGUMENT, ORT_INVALID_ARGUMENT);
SAME(LB_ORT_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME(LB_ORT_UINT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
SAME(LB_ORT_INT64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
SAME(LB_ORT_REQUIRED, INPUT_OUTPUT_REQUIRED);
SAME(LB_ORT_OPTIONAL, INPUT_OUTPUT_OPTIONAL);
