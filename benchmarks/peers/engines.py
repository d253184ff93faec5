"""The engines that race: how each converts an fp32 ONNX file, and how it runs the result."""

import logging
import multiprocessing
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import lowbit
from benchmarks.datasets import Feeds
from benchmarks.graphs import save_fp8_conv_gelu
from benchmarks.timing import take_turn

logging.disable(logging.WARNING)  # ONNX Runtime's quantizers log a line for each node.


@dataclass(frozen=True)
class Session:
    """A loaded model. `run` gives its first output, and `turn(feeds, seconds)` the seconds of one run."""

    run: Callable[[Feeds], np.ndarray]
    turn: Callable[[Feeds, float], float]


@dataclass(frozen=True)
class Engine:
    """`convert(source, folder)` fills a folder; `load(folders, threads)` cycles through copies of it."""

    name: str
    convert: Callable[[Path, Path], object]
    load: Callable[[Sequence[Path], int], AbstractContextManager[Session]]

    @property
    def is_lowbit(self) -> bool:
        return self.name.startswith("lowbit")

    def converted(self, source: Path, work: Path, reuse: bool = True) -> Path:
        """The folder with this engine's form of `source`, made afresh unless it can be reused."""
        folder = work / source.stem / re.sub(r"\W+", "-", self.name.lower())
        if not (reuse and folder.exists() and folder.stat().st_mtime >= source.stat().st_mtime):
            unfinished = folder.with_suffix(".unfinished")
            for stale in (folder, unfinished):
                shutil.rmtree(stale, ignore_errors=True)
            unfinished.mkdir(parents=True)
            self.convert(source, unfinished)
            unfinished.rename(folder)
        return folder


def _in_process(runs: Sequence[Callable[[Feeds], np.ndarray]]) -> Session:
    return Session(runs[0], lambda feeds, seconds: take_turn([partial(run, feeds) for run in runs], seconds))


def lowbit_engine(name: str, **options: Any) -> Engine:
    def convert(source: Path, folder: Path) -> None:
        lowbit.compile(source, folder / "model.lowbit", **options)

    @contextmanager
    def load(folders: Sequence[Path], threads: int) -> Iterator[Session]:
        runners = [lowbit.Runner(folder / "model.lowbit", threads=threads) for folder in folders]
        yield _in_process([lambda feeds, r=r: next(iter(r.run(feeds).values())) for r in runners])

    return Engine(f"lowbit {name}", convert, load)


def _onnx_runtime_engine(name: str, save: Callable[[Path, Path], object]) -> Engine:
    @contextmanager
    def load(folders: Sequence[Path], threads: int) -> Iterator[Session]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        sessions = [onnxruntime.InferenceSession(folder / "model.onnx", options) for folder in folders]
        yield _in_process([lambda feeds, s=s: s.run(None, feeds)[0] for s in sessions])

    return Engine(f"ONNX Runtime {name}", lambda source, folder: save(source, folder / "model.onnx"), load)


def _save_dynamic_int8(source: Path, path: Path) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes Gemm's weights but not their recorded shapes.
    # Without reduce_range, its 16-bit sums saturate on CPUs that lack VNNI.
    quantize_dynamic(model, path, weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)


def _save_matmul_nbits(source: Path, path: Path, block_size: int) -> None:
    quantizer = MatMulNBitsQuantizer(
        onnx.version_converter.convert_version(onnx.load(source), 21),
        block_size=block_size,
        is_symmetric=True,
        accuracy_level=4,  # Rounds activations to int8, its fastest path.
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _openvino_command(python: Path, *arguments: object) -> list[str]:
    return [str(python), "-m", "benchmarks.peers.openvino_app", *map(str, arguments)]


def openvino_version(python: Path) -> str:
    return subprocess.check_output(_openvino_command(python, "version"), text=True).strip()


def openvino_engine(python: Path, precision: str) -> Engine:
    def convert(source: Path, folder: Path) -> None:
        command = _openvino_command(python, "convert", source, folder, precision)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    @contextmanager
    def load(folders: Sequence[Path], threads: int) -> Iterator[Session]:
        ours, theirs = multiprocessing.Pipe()
        command = _openvino_command(python, "serve", theirs.fileno(), threads, precision, *folders)

        def ask(feeds: Feeds, seconds: float | None = None) -> Any:
            ours.send((feeds, seconds))
            return ours.recv()

        with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours:
            theirs.close()
            ours.recv()
            yield Session(ask, ask)
            ours.send(None)

    return Engine(f"OpenVINO {precision}", convert, load)


ORT_FP32 = _onnx_runtime_engine("fp32", shutil.copyfile)
ORT_INT8 = _onnx_runtime_engine("int8", _save_dynamic_int8)
ORT_INT4 = [  # Small blocks are more accurate, and large ones faster.
    _onnx_runtime_engine(f"int4/{size}", partial(_save_matmul_nbits, block_size=size)) for size in (32, 128)
]
ORT_FP8_CONV = _onnx_runtime_engine("fp8", save_fp8_conv_gelu)
LOWBIT = {precision: lowbit_engine(precision, precision=precision) for precision in ("fp16", "fp8", "int4")}
LOWBIT_FP8_ACTIVATIONS = lowbit_engine("fp8, fp8 activations", precision="fp8", activations="fp8")
