"""``lowbit.compile``."""

import os
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from lowbit.bundle.files import user_path
from lowbit.compiler.frontend.source import SourceLike
from lowbit.compiler.job import Job
from lowbit.compiler.options import Names, parse_options
from lowbit.compiler.pipeline import run_job
from lowbit.errors import InvalidInputError
from lowbit.report.data import Report


def compile(
    source: SourceLike,
    output: str | os.PathLike[str],
    *,
    precision: str | None = None,
    calibration: str | os.PathLike[str] | Mapping[str, ArrayLike] | None = None,
    max_error: float | None = None,
    fp8_format: str | None = None,
    group_size: int = 64,
    activations: str | None = None,
    exact: bool = False,
    keep: Names = None,
    variable: Names | Mapping[str, str] = None,
    input_shape: Names | Mapping[str, Sequence[int]] = None,
    passes: Names = None,
    skip_pass: Names = None,
) -> Report:
    """Compiles an ONNX model into a bundle at ``output``, and reports what that cost and saved.

    ``source`` is a path, ``hf://OWNER/REPO/PATH.onnx`` or an ``onnx.ModelProto``, which is not changed.
    Each keyword is the option of ``lowbit compile`` with that name; ``passes`` is ``--pass``. An option
    that can be repeated takes one string or a list, and ``variable`` and ``input_shape`` also take a dict.
    """
    options = parse_options(
        precision=precision,
        fp8_format=fp8_format,
        group_size=group_size,
        activations=activations,
        exact=exact,
        max_error=max_error,
        keep=keep,
        variable=variable,
        input_shape=input_shape,
        passes=passes,
        skip_pass=skip_pass,
    )
    if not isinstance(output, str | os.PathLike):
        raise InvalidInputError(f"output is a {type(output).__name__}; pass the bundle's path.")
    return run_job(Job(source, user_path(output), options, calibration=calibration))
