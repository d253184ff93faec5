"""ONNX Runtime's quantizers for 4-bit blocks and for calibrated int8, set for accuracy over speed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
from onnxruntime.quantization import QuantType, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.datasets import Feeds
from benchmarks.peers.engines import ORT_FP32, Engine
from benchmarks.peers.onnx_runtime_tools import SampleReader

_BLOCK_SIZE = 32


def _save_static_int8(samples: Sequence[Feeds], source: Path, folder: Path) -> None:
    # Signed activations would let the 16-bit sums saturate on CPUs that lack VNNI.
    quantize_static(
        source,
        folder / "model.onnx",
        SampleReader(samples),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"],
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QUInt8,
    )


def _save_int4(source: Path, folder: Path) -> None:
    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    quantizer = MatMulNBitsQuantizer(model, block_size=_BLOCK_SIZE, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "model.onnx")


INT4 = replace(ORT_FP32, name="ONNX Runtime int4", convert=_save_int4)


def static_int8(samples: Sequence[Feeds]) -> Engine:
    return replace(
        ORT_FP32, name="ONNX Runtime int8, calibrated", convert=partial(_save_static_int8, samples)
    )
