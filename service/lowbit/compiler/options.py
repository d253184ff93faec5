"""The compile options, listed once for ``lowbit.compile``, the command line and compile jobs.

Every command imports this for its flags, so it must not import the rest of the compiler.
"""

import fnmatch
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, get_args

import msgspec
import numpy as np

from lowbit.bundle.manifest import Placement
from lowbit.bundle.task import TaskKind
from lowbit.errors import OptionError
from lowbit.formats.base import Format
from lowbit.formats.casts.fp8 import FP8_FORMATS, fp8_format
from lowbit.formats.int4 import DEFAULT_GROUP_SIZE, GROUP_SIZES
from lowbit.formats.registry import DEFAULT_PRECISION, PRECISIONS, UNCOMPRESSED, formats_for

FLOORS = {"fp16": 0.01, "fp8": 0.08, "int8": 0.05, "int4": 0.15}
"""For each precision, the relative error that an output may have when no limit is given."""
NO_CALIBRATION = "none"
LIMITS = ("max_error", "min_agreement", "min_cosine")
TASK_PRECISION = "int8"
_MOST_INPUT_VALUES = 1 << 32
_Parser = Callable[[str, Any], object]
"""Given an option's name and what the user passed, returns the checked value."""


def _one_of(*choices: object) -> _Parser:
    def parse(option: str, value: object) -> object:
        if value not in choices:
            listed = ", ".join(str(choice) for choice in choices if choice is not None)
            raise OptionError(f"{option} is {value!r}; choose from {listed}.")
        return choices[choices.index(value)]

    return parse


def _relative_error(option: str, value: Any) -> float | None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf):
        raise OptionError(f"{option} is {value!r}; pass a relative error such as 0.03.")
    return None if value is None else float(value)


def _fraction(example: float) -> _Parser:
    def parse(option: str, value: Any) -> float | None:
        is_number = isinstance(value, Real)
        if value is not None and not (is_number and 0 < value < 1):
            raise OptionError(f"{option} is {value!r}; pass a number between 0 and 1, such as {example}.")
        return None if value is None else float(value)

    return parse


def _calibration(option: str, value: object) -> object:
    if value not in (None, NO_CALIBRATION):
        raise OptionError(
            f"{option} can only be {NO_CALIBRATION!r} among the options; upload data in the field {option}."
        )
    return value


def _names(option: str, value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if value is not None and not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option} is {value!r}; pass a string or a list of strings.")
    return tuple(name for name in names if isinstance(name, str))


def _variables(option: str, value: object) -> dict[str, Placement]:
    if not isinstance(value, Mapping):
        texts = _names(option, value)
        pairs = (text.rpartition("=") if "=" in text else (text, "", "sharded") for text in texts)
        value = {name: placement for name, _, placement in pairs}
    for name, placement in value.items():
        if not isinstance(name, str):
            raise OptionError(f"variable has the key {name!r}; pass the names of weights.")
        _one_of(*get_args(Placement))(f"variable {name!r}: the placement", placement)
    return msgspec.convert(value, dict[str, Placement])


def _plain(sizes: object) -> object:
    """Converts NumPy's integers to Python's."""
    listed = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    if not isinstance(listed, list | tuple):
        return listed
    return [int(size) if isinstance(size, np.integer) else size for size in listed]


def _input_shapes(option: str, value: object) -> dict[str, tuple[int, ...]]:
    given: Mapping[str, object]
    if isinstance(value, Mapping):
        given = {name: _plain(sizes) for name, sizes in value.items()}
    else:
        pairs = (text.rpartition("=") for text in _names(option, value))
        given = {name: [size.strip() for size in sizes.split(",") if sizes] for name, _, sizes in pairs}
    problem = OptionError(f"input_shape is {value!r}; write NAME=1,3,224,224, with -1 for a free size.")
    try:
        shapes = msgspec.convert(given, dict[str, tuple[int, ...]], strict=False)
    except msgspec.ValidationError as error:
        raise problem from error
    if "" in shapes or any(size < 1 and size != -1 for shape in shapes.values() for size in shape):
        raise problem
    if any(abs(math.prod(shape)) > _MOST_INPUT_VALUES for shape in shapes.values()):
        raise OptionError(f"input_shape {value!r} is too large; an input holds at most 2^32 values.")
    return shapes


def _option(parse: _Parser, kind: object, metavar: str | None, help: str, default: object = None) -> Any:
    """``kind`` is the type of its flag on the command line."""
    return field(default=default, metadata={"parse": parse, "kind": kind, "metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks what the user passed, and holds it in the annotated types."""

    precision: str = _option(
        _one_of(None, *PRECISIONS),
        str,
        "|".join(reversed(PRECISIONS)),
        f"How weights are stored. The default is {DEFAULT_PRECISION} for an ONNX file, and {TASK_PRECISION}"
        f" for a text or image model. With an accuracy limit, the search starts from {PRECISIONS[0]}.",
    )
    fp8_format: str | None = _option(
        lambda _, name: None if name is None else fp8_format(name).name,
        str,
        "FORMAT",
        "The format of fp8 weights: {} (the default), {}, {} or {}.".format(*FP8_FORMATS),
    )
    group_size: int = _option(
        _one_of(*GROUP_SIZES),
        int,
        "|".join(map(str, GROUP_SIZES)),
        "How many int4 weights share a scale and bias.",
        DEFAULT_GROUP_SIZE,
    )
    activations: str | None = _option(
        _one_of(None, "fp8"),
        str,
        "fp8",
        "Simulate an fp8 accelerator, by also rounding the inputs of Conv, MatMul and Gemm to fp8.",
    )
    exact: bool = _option(
        _one_of(False, True),
        bool,
        None,
        "Multiply in fp32, which is slower than the usual integer arithmetic.",
        False,
    )
    max_error: float | None = _option(
        _relative_error,
        float,
        "E",
        "Find the smallest bundle whose outputs have a relative error of at most E, such as 0.03. Needs"
        " --calibration.",
    )
    min_agreement: float | None = _option(
        _fraction(0.99),
        float,
        "A",
        "Find the smallest bundle that picks the same class as the source for this share of the samples,"
        " such as 0.99. Needs --calibration.",
    )
    min_cosine: float | None = _option(
        _fraction(0.999),
        float,
        "C",
        "Find the smallest bundle whose outputs have a mean cosine similarity of at least C to the"
        " source's, such as 0.999. Needs --calibration.",
    )
    calibration: str | None = _option(
        _calibration,
        str,
        f"DATA|{NO_CALIBRATION}",
        "Sample inputs to fit the rounding to, in place of synthetic ones: an .npz or .npy file, a folder"
        f" of those, a text file, or a folder of images. '{NO_CALIBRATION}' turns calibration and widening"
        " off.",
    )
    """Data is not an option's value, since a compile job takes it as a file."""
    task: str | None = _option(
        _one_of(None, *get_args(TaskKind)),
        str,
        "|".join(get_args(TaskKind)),
        "What a text or image model does, if its repository does not say.",
    )
    pooling: str | None = _option(
        _one_of(None, "mean", "cls", "last"),
        str,
        "mean|cls|last",
        "How to make one vector for each text or image, if the repository does not say.",
    )
    keep: tuple[str, ...] = _option(
        _names,
        list[str],
        "GLOB",
        "Do not compress the weights whose own name or node's name matches. Can be repeated.",
    )
    variable: Mapping[str, Placement] = _option(
        _variables,
        list[str],
        "NAME[=PLACEMENT]",
        "Let a server read and replace this weight. PLACEMENT is sharded (the default), replicated,"
        " remote or remote_sharded. Can be repeated.",
    )
    input_shape: Mapping[str, tuple[int, ...]] = _option(
        _input_shapes,
        list[str],
        "NAME=1,3,224,224",
        "Fix an input's shape. -1 leaves a size as it is. Can be repeated.",
    )
    passes: tuple[str, ...] = _option(
        _names, list[str], "NAME", "Also run this graph rewrite, such as int64_to_int32. Can be repeated."
    )
    skip_pass: tuple[str, ...] = _option(
        _names, list[str], "NAME", "Leave out this graph rewrite, such as constant_folding. Can be repeated."
    )

    def __post_init__(self) -> None:
        parsed = {f.name: f.metadata["parse"](f.name, getattr(self, f.name)) for f in fields(self)}
        default = PRECISIONS[0] if self.limits else DEFAULT_PRECISION
        vars(self).update(parsed, precision=parsed["precision"] or default)
        vars(self)["_chooses_precision"] = parsed["precision"] or default != DEFAULT_PRECISION

    def for_a_task(self) -> "Options":
        """The options for a text or image model, whose default precision is narrower."""
        return self if vars(self)["_chooses_precision"] else replace(self, precision=TASK_PRECISION)

    @property
    def limits(self) -> dict[str, float]:
        """Those of the limits on accuracy that were given."""
        return {name: getattr(self, name) for name in LIMITS if getattr(self, name) is not None}

    @property
    def floor(self) -> float | None:
        """The relative error to which layers are widened, unless limits take its place."""
        if self.limits or self.calibration == NO_CALIBRATION or not self.compresses:
            return None
        return FLOORS[self.precision]

    @property
    def compresses(self) -> bool:
        return self.precision != UNCOMPRESSED

    def formats(self, precision: str) -> list[Format]:
        """The formats that a weight may take at a precision, with the default first."""
        return formats_for(precision, self.group_size, self.fp8_format)

    def keeps(self, names: Iterable[str | None]) -> bool:
        return any(matches(name, glob) for name in names for glob in self.keep)


parse_options: Callable[..., Options] = Options
"""The constructor, typed for what users pass: a string for a list, for example."""


def flag(option: str) -> str:
    return "--pass" if option == "passes" else "--" + option.replace("_", "-")


def matches(name: str | None, glob: str) -> bool:
    return name is not None and (name == glob or fnmatch.fnmatchcase(name, glob))
