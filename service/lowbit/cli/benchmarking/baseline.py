"""Times a model beside its ONNX source, in turns, so that a busy machine slows both alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.task import TaskSpec
from lowbit.compiler.frontend.importers import read_source, read_source_of
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.frontend.source import as_model_error
from lowbit.compiler.serialize import split_weights
from lowbit.errors import InvalidInputError
from lowbit.runtime.engine import Engine

Call = Callable[[], object]
Feeds = Mapping[str, np.ndarray]

_TURN_SECONDS = 0.04
_TURN_CALLS = 10
_ROUNDS_A_SECOND = 15


class OnnxModel:
    """An ONNX file on ONNX Runtime's own kernels, with all of its optimisations on."""

    def __init__(self, source: str, threads: int, task: TaskSpec | None = None) -> None:
        """``task`` is that of the bundle which was compiled from ``source``."""
        model = prepare(read_source_of(task, source) if task else read_source(source), {}, ())
        self.inputs: tuple[TensorSpec, ...] = model.inputs
        self._source = source
        with as_model_error():
            self._engine = Engine(*split_weights(model.ir), threads)

    def call_with(self, feeds: Feeds) -> Call:
        """The feeds are cast to its types, since a pass may have narrowed a bundle's."""
        if sorted(feeds) != (names := sorted(spec.name for spec in self.inputs)):
            raise InvalidInputError(
                f"{self._source} takes the inputs {names}, not {sorted(feeds)}; pass the model's own source."
            )
        typed = {spec.name: feeds[spec.name].astype(spec.numpy_dtype, copy=False) for spec in self.inputs}
        return lambda: self._engine.run(typed)


@dataclass(frozen=True)
class Comparison:
    speedup: float
    """The median over rounds of the baseline's time divided by the model's."""
    seconds: float
    baseline_seconds: float

    def describe(self, baseline: str) -> str:
        times = f"{self.seconds * 1e3:.3f} ms against {self.baseline_seconds * 1e3:.3f} ms"
        return f"{self.speedup:.2f} times the speed of {baseline} on ONNX Runtime ({times})"


def compare(
    call: Call, baseline: Call, seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Comparison:
    """Takes about ``seconds``. A small model takes far less, and a slow one at least two calls of each."""

    def turn(run: Call) -> float:
        """The fastest call, which leaves out the one that refills the caches."""
        times: list[float] = []
        while len(times) < _TURN_CALLS and (len(times) < 2 or sum(times) < _TURN_SECONDS):
            before = clock()
            run()
            times.append(clock() - before)
        return min(times)

    deadline, rounds = clock() + seconds, list[tuple[float, float]]()
    while not rounds or (clock() < deadline and len(rounds) < seconds * _ROUNDS_A_SECOND):
        rounds.append((turn(call), turn(baseline)))
    speedup = statistics.median(theirs / ours for ours, theirs in rounds)
    return Comparison(speedup, *map(statistics.median, zip(*rounds, strict=True)))
