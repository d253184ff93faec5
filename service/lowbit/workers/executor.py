"""Runs batches inside a worker: join the requests, run once, split the outputs."""

import contextlib
import logging
import time

from lowbit.bundle.reader import open_bundle
from lowbit.bundle.samples import make_inputs
from lowbit.errors import InferenceError
from lowbit.runtime.arena import shrink_arena
from lowbit.runtime.batching import Tensors, batching_for
from lowbit.runtime.engine import OutOfMemoryError
from lowbit.runtime.session import Session, reason_to_distrust_batching
from lowbit.tasks.model import Task, TaskModel
from lowbit.workers.memory import MemoryLimit, trim_heap
from lowbit.workers.messages import (
    Batch,
    BatchResult,
    Failure,
    Load,
    Outcome,
    OutOfMemory,
    Step,
    refuse_large_output,
)
from lowbit.workers.placement import PlacedVariables
from lowbit.workers.tasks import answer_pieces

_log = logging.getLogger(__name__)

_MOST_BYTES_UNDIVIDED = 256 << 20  # past this, independent rows run as fast in pieces
_NOT_WORTH_RELEASING_BYTES = 16 << 20
_TOO_QUICK_TO_GROW_SECONDS = 0.002


class Executor:
    def __init__(self, load: Load, memory: MemoryLimit) -> None:
        self._memory = memory
        bundle = open_bundle(load.bundle_path, verify=False)  # the server verified its private copy
        self._session = Session(bundle, threads=load.threads)
        self.reason_not_to_batch = reason_to_distrust_batching(bundle)
        self._batching = None if self.reason_not_to_batch else batching_for(bundle.manifest)
        self._max_output_bytes = load.max_output_bytes
        self.variables = PlacedVariables(bundle)
        task = Task.of(bundle)
        self._task_model = TaskModel(task, bundle.manifest, self._batching) if task else None
        self._takes_images = task is not None and task.spec.image is not None
        if bundle.manifest.samples:
            with contextlib.suppress(InferenceError):
                feeds = make_inputs(bundle.manifest.inputs, bundle.manifest.samples)
                self._session.run(feeds, None, self.variables.for_run())

        self._loaded_bytes = memory.measure()

    def run(self, batch: Batch, step: Step) -> BatchResult:
        """Runs a batch. If the joined run fails, each member runs alone, so that only the bad ones fail."""
        started = time.perf_counter()
        members: list[Outcome] = []
        if batch.pieces and self._task_model:
            return self._run_pieces(self._task_model, batch, step)
        if self._batching is not None and len(batch.members) > 1:
            outputs = self._run(self._batching.join(batch.members), batch.outputs, step.run_bytes, step)
            if isinstance(outputs, dict):
                members += self._batching.split(outputs, batch.members) or ()
        members = members or self._run_each(batch, step)
        return BatchResult(members, time.perf_counter() - started)

    def release_memory(self, keep_bytes: int = _NOT_WORTH_RELEASING_BYTES) -> None:
        """Gives back what earlier runs took, if that is over ``keep_bytes``."""
        if self._memory.measure() - self._loaded_bytes > keep_bytes:
            shrink_arena()
            trim_heap()
            self._memory.measure()

    def _run_pieces(self, model: TaskModel, batch: Batch, step: Step) -> BatchResult:
        started, run_seconds = time.perf_counter(), 0.0

        def run(feeds: Tensors) -> Outcome:
            nonlocal run_seconds
            before = time.perf_counter()
            outcome = self._run(feeds, batch.outputs, step.run_bytes, step)
            run_seconds += time.perf_counter() - before
            self._bound_decoding(step)
            return outcome

        self._bound_decoding(step)
        try:
            members = answer_pieces(model, run, batch.pieces)
        finally:
            if self._takes_images:
                self._memory.lift()
        if self._takes_images:
            all_answered = all(isinstance(each, dict) for each in members)
            self.release_memory(step.keep_bytes if all_answered else _NOT_WORTH_RELEASING_BYTES)
            if not step.large:  # some decoders report lack of memory as a damaged file
                members = [OutOfMemory() if isinstance(each, Failure) else each for each in members]
        seconds = time.perf_counter() - started
        return BatchResult(members, seconds, seconds - run_seconds)

    def _bound_decoding(self, step: Step) -> None:
        """A small file can hold a huge image. Texts have a limit, and a tokenizer aborts without memory."""
        if self._takes_images:
            self._memory.measure()
            self._memory.allow(step.run_bytes)

    def _run_each(self, batch: Batch, step: Step) -> list[Outcome]:
        """The outputs are kept until all have run. So once they fill half a run's memory, the rest wait."""
        outcomes: list[Outcome] = []
        held_bytes = 0
        for feeds in batch.members:
            if held_bytes > step.run_bytes // 2:
                outcomes.append(OutOfMemory(divisible=self._is_divisible(feeds)))
                continue
            outcomes.append(outcome := self._run_alone(feeds, batch.outputs, step))
            if isinstance(outcome, dict):
                held_bytes += sum(value.nbytes for value in outcome.values())
        return outcomes

    def _run_alone(self, feeds: Tensors, names: tuple[str, ...], step: Step) -> Outcome:
        divisible = self._is_divisible(feeds)
        run_bytes = min(step.run_bytes, _MOST_BYTES_UNDIVIDED) if divisible else step.run_bytes
        outcome = self._run(feeds, names, run_bytes, step)
        return OutOfMemory(outcome.least_bytes, divisible) if isinstance(outcome, OutOfMemory) else outcome

    def _run(self, feeds: Tensors, names: tuple[str, ...], run_bytes: int, step: Step) -> Outcome:
        started = time.perf_counter()
        outcome = self._run_within(feeds, names, run_bytes)
        if isinstance(outcome, OutOfMemory):
            self.release_memory()
        elif (
            time.perf_counter() - started > _TOO_QUICK_TO_GROW_SECONDS
            and self._memory.measure() - self._loaded_bytes > step.keep_bytes
        ):
            if isinstance(outcome, dict):  # which would hold on to the engine's blocks
                with contextlib.suppress(MemoryError):
                    outcome = {name: value.copy() for name, value in outcome.items()}
            self.release_memory()
        return outcome

    def _run_within(self, feeds: Tensors, names: tuple[str, ...], run_bytes: int) -> Outcome:
        try:
            self._memory.allow(run_bytes + self.variables.run_bytes)
            try:
                outputs = self._session.run(feeds, names, self.variables.for_run())
            finally:
                self._memory.lift()
        except OutOfMemoryError as error:
            return OutOfMemory(error.least_bytes)
        except MemoryError:
            return OutOfMemory()
        except InferenceError as error:
            return Failure(str(error), bad_input=True)
        except Exception as error:
            _log.exception("Inference failed")
            return Failure(f"{type(error).__name__}: {error}")
        for name, value in outputs.items():
            if value.nbytes > self._max_output_bytes:
                return refuse_large_output(name, value.nbytes, self._max_output_bytes)
        return outputs

    def _is_divisible(self, feeds: Tensors) -> bool:
        rows = 0 if self._batching is None else len(next(iter(feeds.values())))
        return rows > 1 and all(len(value) == rows for value in feeds.values())
