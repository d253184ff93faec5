"""Runs a bundle in the caller's process."""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.signature import check_feeds, check_names
from lowbit.errors import InvalidInputError
from lowbit.runtime.session import Session

_MOST_THREADS = 1024


class Runner:
    """A bundle, ready to run. Threads may share one.

    The weights stay in the mapped file. Replace that file by rename, as ``lowbit compile`` does, and never
    by writing into it.
    """

    def __init__(self, bundle_path: str | os.PathLike[str], threads: int = 1) -> None:
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= _MOST_THREADS:
            raise InvalidInputError(f"threads is {threads!r}; pass an integer from 1 to {_MOST_THREADS}.")
        bundle = open_bundle(bundle_path)
        self._manifest = bundle.manifest
        self._session = Session(bundle, int(threads))
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="lowbit-runner")

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a ``name``, a ``dtype`` and a ``shape``, where a free size is a string or None."""
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Arrays must have the inputs' own types. Lists and Python numbers are converted."""
        return self._run(self._checked(feeds))

    def submit(self, feeds: Mapping[str, ArrayLike]) -> Future[dict[str, np.ndarray]]:
        """Queues a run on a copy of the feeds. Runs finish in the order in which they were submitted."""
        copies = {name: value.copy() for name, value in self._checked(feeds).items()}
        return self._queue.submit(self._run, copies)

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
