"""Runs a bundle in the caller's process."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.signature import check_feeds, check_names
from lowbit.bundle.task import TaskKind, TaskSpec
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import batching_for
from lowbit.runtime.guarded_session import GuardedSession
from lowbit.tasks import answers, calls
from lowbit.tasks.calls import RawInput
from lowbit.tasks.inputs import Inputs, check_count, make_inputs, require_task
from lowbit.tasks.model import Task, TaskModel

_MOST_THREADS = 1024


class Runner:
    """A bundle, ready to run. Threads may share one.

    The weights stay in the mapped file. Replace that file by rename, as ``lowbit compile`` does: after a
    write into it, runs raise ``BundleError``.
    """

    def __init__(self, bundle_path: str | os.PathLike[str], threads: int = 1) -> None:
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= _MOST_THREADS:
            raise InvalidInputError(f"threads is {threads!r}; pass an integer from 1 to {_MOST_THREADS}.")
        bundle = open_bundle(bundle_path)
        self._manifest = bundle.manifest
        self._session = GuardedSession(bundle, int(threads))
        self._task = Task.of(bundle)
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="lowbit-runner")

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a ``name``, a ``dtype`` and a ``shape``, where a free size is a string or None."""
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    @property
    def task(self) -> TaskKind | None:
        """Which of ``embed``, ``rerank`` and ``classify`` the model does. None if it takes only tensors."""
        return self._manifest.task.kind if self._manifest.task else None

    def embed(
        self,
        inputs: RawInput | Iterable[RawInput],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """A float32 row for each text or image, or one vector for a single input.

        An image is a path or the bytes of a file. A text past the model's limit is refused, unless
        ``truncate`` is set. ``dimensions`` keeps the start of each vector, and normalizes it again.
        """
        task = require_task(self._manifest.task, "embed")
        check_count("dimensions", dimensions, task.width)
        items, is_single = calls.as_items(task, inputs, "inputs")
        checked = make_inputs(task, items, truncate=truncate, prompt_name=prompt_name)
        vectors = answers.shortened(self._answer(task, checked), dimensions)
        return vectors[0] if is_single else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """Each document's relevance from 0 to 1, in the order given. A long document is cut to fit."""
        task = require_task(self._manifest.task, "rerank")
        checked = make_inputs(task, calls.as_items(task, documents, "documents")[0], query=query)
        return answers.relevance(task, self._answer(task, checked))

    def classify(
        self,
        inputs: RawInput | Iterable[RawInput | Sequence[str]],
        *,
        top_k: int | None = None,
        truncate: bool = False,
    ) -> answers.Classification:
        """``labels`` and ``scores``, best first, with a row for each text, pair of texts or image."""
        task = require_task(self._manifest.task, "classify")
        check_count("top_k", top_k)
        items, is_single = calls.as_items(task, inputs, "inputs")
        logits = self._answer(task, make_inputs(task, items, truncate=truncate))
        best = answers.best_labels(task, logits, top_k)
        return answers.Classification(best.labels[0], best.scores[0]) if is_single else best

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Arrays must have the inputs' own types. Lists and Python numbers are converted."""
        return self._run(self._checked(feeds))

    def submit(self, feeds: Mapping[str, ArrayLike]) -> Future[dict[str, np.ndarray]]:
        """Queues a run on a copy of the feeds. Runs finish in the order in which they were submitted."""
        copies = {name: value.copy() for name, value in self._checked(feeds).items()}
        return self._queue.submit(self._run, copies)

    def _answer(self, task: TaskSpec, inputs: Inputs) -> np.ndarray:
        return calls.answer(self._task_model, self._session.run, task, inputs)

    @cached_property
    def _task_model(self) -> TaskModel:
        assert self._task is not None
        return TaskModel(self._task, self._manifest, batching_for(self._manifest))

    def _run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._session.run(feeds)
        # An output that is also a variable comes back as a view of the mapped file.
        for spec in self._manifest.variables:
            if spec.name in outputs:
                outputs[spec.name] = outputs[spec.name].copy()
        return outputs

    def _checked(self, feeds: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        if not isinstance(feeds, Mapping):
            names = [spec.name for spec in self.inputs]
            raise InvalidInputError(f"feeds is a {type(feeds).__name__}; pass a dict with the keys {names}.")
        check_names(self.inputs, feeds)
        arrays = {spec.name: _as_array(spec, feeds[spec.name]) for spec in self.inputs}
        check_feeds(self.inputs, arrays)
        return arrays


def _as_array(spec: TensorSpec, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value, object if spec.dtype == "string" else None)
    except ValueError as error:
        raise InvalidInputError(f"Input {spec.name!r} is not a rectangular array of {spec.dtype}.") from error
    if spec.dtype == "string":
        return np.array([_as_text(spec, each) for each in array.flat], object).reshape(array.shape)
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.numpy_dtype)
        rounds = spec.numpy_dtype.kind == "f" and np.array_equal(np.isinf(converted), np.isinf(array))
        if not (rounds or np.array_equal(converted, array)):
            raise InvalidInputError(f"Input {spec.name!r} has numbers that {spec.dtype} cannot hold.")
        return converted
    return np.require(array, array.dtype.newbyteorder("="), "A")


def _as_text(spec: TensorSpec, element: object) -> str:
    if isinstance(element, str):
        return element
    if not isinstance(element, bytes):
        raise InvalidInputError(f"Input {spec.name!r} holds {element!r:.40}, but the model expects strings.")
    try:
        return element.decode()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"Input {spec.name!r} holds bytes that are not UTF-8 text.") from error
