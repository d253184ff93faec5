"""Checks that a manifest agrees with itself, so that whatever reads it next can rely on it."""

import math
from collections.abc import Iterator
from typing import get_args

import numpy as np

from lowbit.bundle.manifest import (
    GRAPH_MEMBER,
    REPORT_MEMBER,
    WEIGHTS_MEMBER,
    ElementType,
    Manifest,
    SampleSpec,
    VariableSpec,
)
from lowbit.bundle.samples import MOST_SYNTHETIC_VALUES
from lowbit.bundle.task import TOKEN_INPUTS, TOKENIZER_MEMBER, TaskSpec
from lowbit.bundle.variables import stored_bytes, weight_format
from lowbit.errors import InvalidInputError

_MOST_AXES = 64
_MOST_VARIABLE_VALUES = 1 << 48
_INT64 = np.iinfo(np.int64)


def contradictions(manifest: Manifest) -> Iterator[str]:
    if manifest.format_version < 1:
        yield f"there is no format {manifest.format_version}"
    for name in (GRAPH_MEMBER, REPORT_MEMBER, WEIGHTS_MEMBER, *(spec.member for spec in manifest.variables)):
        if name not in manifest.members:
            yield f"its manifest does not list {name}"
    inputs = [spec.name for spec in manifest.inputs]
    if len({*inputs, *(spec.name for spec in manifest.variables)}) < len(inputs) + len(manifest.variables):
        yield "two inputs or variables have one name"
    if manifest.samples and (
        set(manifest.samples) != set(inputs) or not all(map(_is_valid_recipe, manifest.samples.values()))
    ):
        yield "its recipes for synthetic inputs do not suit its inputs"
    if manifest.task and not _suits_task(manifest, manifest.task):
        yield "its inputs, outputs or members do not suit its task"
    for spec in manifest.variables:
        member = manifest.members.get(spec.member)
        if not (member and _is_storable(spec) and stored_bytes(spec) == member.size_bytes):
            yield f"variable {spec.name!r} does not have its stated format and shape"


def _suits_task(manifest: Manifest, task: TaskSpec) -> bool:
    inputs = {spec.name for spec in manifest.inputs}
    takes_tokens = {"input_ids"} <= inputs <= set(TOKEN_INPUTS) and TOKENIZER_MEMBER in manifest.members
    gives_rows = len(manifest.outputs) == 1 and manifest.outputs[0].accepts((1, task.width))
    return gives_rows and (takes_tokens if task.text else len(inputs) == 1)


def _is_valid_recipe(sample: SampleSpec) -> bool:
    return _INT64.min <= sample.low <= sample.high <= _INT64.max and _fits(
        sample.shape, MOST_SYNTHETIC_VALUES
    )


def _fits(shape: tuple[int, ...], most_values: int) -> bool:
    """Ignores sizes of zero, since NumPy limits the other sizes even of an empty array."""
    return len(shape) <= _MOST_AXES and math.prod(filter(None, shape)) <= most_values


def _is_storable(spec: VariableSpec) -> bool:
    if not _fits(spec.shape, _MOST_VARIABLE_VALUES):
        return False
    if spec.axes is None:
        return spec.format in get_args(ElementType) and spec.format != "string"
    if len(spec.shape) < 2 or 0 in spec.shape or sorted(spec.axes) != list(range(len(spec.shape))):
        return False
    try:
        return weight_format(spec) is not None
    except InvalidInputError:
        return False
