"""Reads calibration data, as users have it, into samples that the model can run one at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lowbit.bundle.files import user_path
from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.signature import describe_shape
from lowbit.compiler.frontend.arrays import BARE, read_arrays
from lowbit.compiler.samples.raw_data import read_raw_samples
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.tasks.model import Task

CalibrationData = str | os.PathLike[str] | Mapping[str, ArrayLike] | Sequence[object]
"""A list holds raw samples, for a text or image model."""


def read_samples(
    data: CalibrationData, inputs: Sequence[TensorSpec], task: Task | None = None
) -> list[Tensors]:
    """Each sample has every input, in the model's types, with a batch of one unless the model fixes it."""
    if not inputs:
        raise InvalidInputError("The model has no inputs to calibrate on; leave calibration out.")
    if task and (raw := read_raw_samples(data, task, inputs)):
        return raw
    if isinstance(data, Mapping):
        return _samples(data, inputs, "the calibration data")
    if not isinstance(data, str | os.PathLike):
        raise InvalidInputError(f"calibration is a {type(data).__name__}; pass a path or a dict of arrays.")
    path, names = user_path(data), [spec.name for spec in inputs]
    if not path.is_dir():
        return _samples(read_arrays(path, names), inputs, path.name)
    files = _numpy_files(path)
    by_input = {file.stem: file for file in files if file.suffix == ".npy"}
    if by_input.keys() >= set(names):
        return _samples({name: read_arrays(by_input[name]).get(BARE) for name in names}, inputs, path.name)
    return [
        sample
        for file in files
        for sample in _samples(read_arrays(file, names), inputs, file.name, may_be_one_request=True)
    ]


def _numpy_files(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.glob("*"))
        if file.suffix.lower() in (".npz", ".npy") and not file.name.startswith(".")
    ]
    if not files:
        raise InvalidInputError(f"{folder} has no .npz or .npy file; save the samples with numpy.savez.")
    return files


def _samples(
    arrays: Mapping[str, object], inputs: Sequence[TensorSpec], where: str, may_be_one_request: bool = False
) -> list[Tensors]:
    typed = {spec.name: _typed(value, spec, where) for spec, value in _by_input(arrays, inputs, where)}
    stacks = {spec.name: _stack(typed[spec.name], spec, where) for spec in inputs}
    # An input without a free size, such as a threshold, may be given once for all samples.
    shared = {s.name for s in inputs if typed[s.name].shape == s.shape and s.shape[:1] != (1,)}
    counts = {name: len(stack) for name, stack in stacks.items() if name not in shared}
    if len(set(counts.values())) > 1:
        if may_be_one_request and all(spec.accepts(typed[spec.name].shape) for spec in inputs):
            return [typed]
        raise InvalidInputError(
            f"The arrays in {where} hold different numbers of samples, {counts}; make axis 0 the same in all."
        )
    return [
        {name: stack[0 if name in shared else index, ...] for name, stack in stacks.items()}
        for index in range(max(counts.values(), default=1))
    ]


def _by_input(
    arrays: Mapping[str, object], inputs: Sequence[TensorSpec], where: str
) -> Iterator[tuple[TensorSpec, object]]:
    names = [spec.name for spec in inputs]
    for spec in inputs:
        if spec.name in arrays:
            yield spec, arrays[spec.name]
        elif len(inputs) == len(arrays) == 1:
            yield spec, next(iter(arrays.values()))
        else:
            found = "one unnamed array" if BARE in arrays else list(arrays)
            raise InvalidInputError(
                f"Input {spec.name!r} is missing from {where}, which has {found};"
                f" save an array for each of {names} with numpy.savez."
            )


def _typed(value: object, spec: TensorSpec, where: str) -> np.ndarray:
    """The value as an array of the input's type. Only float precision may be lost."""
    subject = f"Input {spec.name!r} in {where}"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(
            f"{subject} is not one array; pad its samples, or save each in a file of its own in a folder."
        ) from error
    if not array.size:
        raise InvalidInputError(f"{subject} is empty; give it some samples.")
    if spec.dtype == "string" and array.dtype.kind in "OSU":
        texts = [
            each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in array.flat
        ]
        return np.array(texts, object).reshape(array.shape)
    if spec.dtype == "string" or array.dtype.kind not in "fiub":
        raise InvalidInputError(f"{subject} has type {array.dtype}, but the model expects {spec.dtype}.")
    with np.errstate(all="ignore"):
        typed = array.astype(spec.numpy_dtype, copy=False)
    if typed.dtype.kind == "f":
        if not np.isfinite(typed).all():
            raise InvalidInputError(f"{subject} has NaN or infinity as {spec.dtype}; remove those samples.")
    elif (lost := typed != array).any():
        raise InvalidInputError(
            f"{subject} holds {array[lost][0]}, which is not a value of {spec.dtype}; save it in that type."
        )
    return typed


def _stack(array: np.ndarray, spec: TensorSpec, where: str) -> np.ndarray:
    """Reshapes the array so that each entry along axis 0 is one whole value of the input."""
    if spec.shape is None:
        return array[:, None] if array.ndim else array[None]
    batch = spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1
    if array.ndim == len(spec.shape) and array.ndim and len(array) >= batch > 0:
        stack = array[: len(array) // batch * batch].reshape(-1, batch, *array.shape[1:])
    else:  # Whole values stacked, or one sample without its batch axis.
        stack = array.reshape((1,) * min(2, len(spec.shape) + 1 - array.ndim) + array.shape)
    if not spec.accepts(stack.shape[1:]):
        raise InvalidInputError(
            f"Input {spec.name!r} in {where} has shape {list(array.shape)}, but the model expects"
            f" {describe_shape(spec)}, with samples along axis 0."
        )
    return stack
