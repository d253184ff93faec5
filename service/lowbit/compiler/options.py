"""The choices that shape a compile, checked before any work starts."""

import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import get_args

import msgspec
import numpy as np

from lowbit.bundle.manifest import Placement
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format
from lowbit.formats.casts.fp8 import fp8_format as find_fp8_format
from lowbit.formats.int4 import GROUP_SIZES
from lowbit.formats.registry import DEFAULT_PRECISION, PRECISIONS, UNCOMPRESSED, formats_for

_MOST_INPUT_VALUES = 1 << 32

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Options:
    precision: str
    fp8_format: str | None
    """None leaves the choice to calibration, and otherwise means the default."""
    group_size: int
    round_activations: bool
    exact: bool
    max_error: float | None
    keep: tuple[str, ...]
    variables: Mapping[str, Placement]
    input_shapes: Mapping[str, tuple[int, ...]]
    passes: tuple[str, ...]
    skipped_passes: tuple[str, ...]

    @property
    def compresses(self) -> bool:
        return self.precision != UNCOMPRESSED

    def formats(self, precision: str) -> list[Format]:
        """The formats that a weight may take at a precision, with the default first."""
        return formats_for(precision, self.group_size, self.fp8_format)

    def keeps(self, names: Iterable[str | None]) -> bool:
        return any(matches(name, glob) for name in names for glob in self.keep)


def matches(name: str | None, glob: str) -> bool:
    return name is not None and (name == glob or fnmatch.fnmatchcase(name, glob))


def parse_options(
    *,
    precision: str | None = None,
    fp8_format: str | None = None,
    group_size: int = 64,
    activations: str | None = None,
    exact: bool = False,
    max_error: float | None = None,
    keep: Names = None,
    variable: Names | Mapping[str, str] = None,
    input_shape: Names | Mapping[str, Sequence[int]] = None,
    passes: Names = None,
    skip_pass: Names = None,
) -> Options:
    if precision is None:
        precision = DEFAULT_PRECISION if max_error is None else PRECISIONS[0]
    _check_choice("precision", precision, PRECISIONS)
    _check_choice("group_size", group_size, GROUP_SIZES)
    _check_choice("activations", activations, (None, "fp8"))
    _check_choice("exact", exact, (False, True))
    is_number = isinstance(max_error, Real) and not isinstance(max_error, bool)
    if max_error is not None and not (is_number and 0 <= max_error < math.inf):
        raise InvalidInputError(f"max_error is {max_error!r}; pass a relative error such as 0.03.")
    return Options(
        precision=precision,
        fp8_format=None if fp8_format is None else find_fp8_format(fp8_format).name,
        group_size=int(group_size),
        round_activations=activations is not None,
        exact=bool(exact),
        max_error=None if max_error is None else float(max_error),
        keep=_names("keep", keep),
        variables=_variables(variable),
        input_shapes=_input_shapes(input_shape),
        passes=_names("passes", passes),
        skipped_passes=_names("skip_pass", skip_pass),
    )


def _check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices if choice is not None)
        raise InvalidInputError(f"{option} is {value!r}; choose from {listed}.")


def _names(option: str, value: Names) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if value is not None and not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f"{option} is {value!r}; pass a string or a list of strings.")
    return tuple(name for name in names if name is not None)


def _variables(value: Names | Mapping[str, str]) -> dict[str, Placement]:
    if not isinstance(value, Mapping):
        pairs = (
            text.rpartition("=") if "=" in text else (text, "", "sharded")
            for text in _names("variable", value)
        )
        value = {name: placement for name, _, placement in pairs}
    for name, placement in value.items():
        if not isinstance(name, str):
            raise InvalidInputError(f"variable has the key {name!r}; pass the names of weights.")
        _check_choice(f"The placement of variable {name!r}", placement, get_args(Placement))
    return msgspec.convert(value, dict[str, Placement])


def _plain(sizes: object) -> object:
    """NumPy's integers as Python's."""
    listed = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    if not isinstance(listed, list | tuple):
        return listed
    return [int(size) if isinstance(size, np.integer) else size for size in listed]


def _input_shapes(value: Names | Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    given: Mapping[str, object]
    if isinstance(value, Mapping):
        given = {name: _plain(sizes) for name, sizes in value.items()}
    else:
        pairs = (text.rpartition("=") for text in _names("input_shape", value))
        given = {name: [size.strip() for size in sizes.split(",") if sizes] for name, _, sizes in pairs}
    problem = InvalidInputError(f"input_shape is {value!r}; write NAME=1,3,224,224, with -1 for a free size.")
    try:
        shapes = msgspec.convert(given, dict[str, tuple[int, ...]], strict=False)
    except msgspec.ValidationError as error:
        raise problem from error
    if "" in shapes or any(size < 1 and size != -1 for shape in shapes.values() for size in shape):
        raise problem
    if any(abs(math.prod(shape)) > _MOST_INPUT_VALUES for shape in shapes.values()):
        raise InvalidInputError(f"input_shape {value!r} is too large; an input holds at most 2^32 values.")
    return shapes
