"""The engines that race: how each converts an fp32 ONNX file, and how it runs the result."""

import logging
import multiprocessing
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

import lowbit
from benchmarks.datasets import Feeds
from benchmarks.peers import onnx_runtime_tools as tools
from benchmarks.timing import take_turn
from lowbit.formats.registry import PRECISIONS, UNCOMPRESSED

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
    version: str = ""
    """A peer's release, and whatever else its converted models depend on."""

    @property
    def is_lowbit(self) -> bool:
        return self.name.startswith("lowbit")

    def folder(self, source: Path, work: Path) -> Path:
        return work / source.stem / re.sub(r"\W+", "-", self.name.lower())

    def converted(self, source: Path, work: Path, reuse: bool = True) -> Path:
        """The folder with this engine's form of `source`, made afresh unless it can be reused."""
        folder = self.folder(source, work)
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

    def convert(source: Path, folder: Path) -> None:
        save(source, folder / "model.onnx")

    return Engine(
        f"ONNX Runtime {name}", convert, load, f"{onnxruntime.__version__}, {tools.WEIGHT_BITS} bits"
    )


def onnx_runtime_fused(model_type: str) -> list[Engine]:
    """fp32 and dynamic int8, each after the transformer optimiser."""
    return [
        _onnx_runtime_engine(f"{precision}, fused", partial(save, model_type=model_type))
        for precision, save in (("fp32", tools.save_fused), ("int8", tools.save_fused_int8))
    ]


def onnx_runtime_static(samples: Sequence[Feeds]) -> Engine:
    return _onnx_runtime_engine("int8, static", partial(tools.save_static_int8, samples=samples))


def _openvino_command(python: Path, *arguments: object) -> list[str]:
    return [str(python), "-m", "benchmarks.peers.openvino_app", *map(str, arguments)]


@cache
def openvino_version(python: Path) -> str:
    return subprocess.check_output(_openvino_command(python, "version"), text=True).strip()


def openvino_engine(python: Path, precision: str, samples: Sequence[Feeds] = ()) -> Engine:
    """With samples to calibrate on, activations are quantized too."""

    def convert(source: Path, folder: Path) -> None:
        with TemporaryDirectory() as calibration:
            for index, feeds in enumerate(samples):
                np.savez(Path(calibration, f"{index:05}.npz"), **feeds)
            command = _openvino_command(python, "convert", source, folder, precision, calibration)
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

    name = f"OpenVINO {precision}" + (", static" if samples else "")
    return Engine(name, convert, load, openvino_version(python))


ORT_FP32 = _onnx_runtime_engine("fp32", shutil.copyfile)
ORT_INT8 = _onnx_runtime_engine("int8", tools.save_dynamic_int8)
LOWBIT = {each: lowbit_engine(each, precision=each) for each in reversed(PRECISIONS) if each != UNCOMPRESSED}
