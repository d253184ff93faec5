"""ONNX Runtime's quantizers for 4-bit blocks and for calibrated int8, set for accuracy over speed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.datasets import Feeds
from benchmarks.peers.engines import ORT_FP32, Engine

_BLOCK_SIZE = 32


class _Reader(CalibrationDataReader):
    def __init__(self, samples: Sequence[Feeds]) -> None:
        self._waiting = list(samples)

    def get_next(self) -> Feeds | None:
        return self._waiting.pop() if self._waiting else None


def _save_static_int8(samples: Sequence[Feeds], source: Path, folder: Path) -> None:
    # Signed activations would let the 16-bit sums saturate on CPUs that lack VNNI.
    quantize_static(
        source,
        folder / "model.onnx",
        _Reader(samples),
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
