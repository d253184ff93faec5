"""ONNX Runtime's offline tools, set for speed: the transformer optimiser, and dynamic and static int8."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from benchmarks.datasets import Feeds
from lowbit.runtime.cpu import cpu_facts

_FLAGS = set(cpu_facts().get("flags", "").split())
WEIGHT_BITS = 7 if _FLAGS and not _FLAGS & {"avx512_vnni", "avx_vnni"} else 8
"""With all eight, its 16-bit sums saturate on x86 CPUs that lack VNNI."""
_WEIGHTS = {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": WEIGHT_BITS == 7}
_DYNAMIC_OPERATORS = ["Attention", "EmbedLayerNormalization", "Gather", "MatMul", "Transpose"]


class SampleReader(CalibrationDataReader):
    def __init__(self, samples: Sequence[Feeds]) -> None:
        self._waiting = list(samples)

    def get_next(self) -> Feeds | None:
        return self._waiting.pop() if self._waiting else None


def _save_simplified(source: Path, path: Path) -> None:
    """The first step of both the optimiser and static quantization."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(source, options)


def save_fused(source: Path, path: Path, model_type: str) -> None:
    from onnxruntime.transformers.optimizer import optimize_model  # Late, since it adds to sys.path.

    _save_simplified(source, path)  # What opt_level=1 does, without importing PyTorch.
    optimize_model(str(path), model_type, opt_level=0).save_model_to_file(str(path))


def save_dynamic_int8(source: Path, path: Path) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes Gemm's weights but not their recorded shapes.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # It cannot infer the fused operators' types.
    quantize_dynamic(model, path, _DYNAMIC_OPERATORS, extra_options=options, **_WEIGHTS)


def save_fused_int8(source: Path, path: Path, model_type: str) -> None:
    save_fused(source, path, model_type)
    save_dynamic_int8(path, path)


def save_static_int8(source: Path, path: Path, samples: Sequence[Feeds]) -> None:
    _save_simplified(source, path)
    quantize_static(path, path, SampleReader(samples), activation_type=QuantType.QUInt8, **_WEIGHTS)
