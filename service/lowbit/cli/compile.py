"""``lowbit compile``. Its options are generated from the fields of Options."""

import dataclasses
import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lowbit.compiler.options import Options, flag

Output = Annotated[Path, Option("--output", "-o", metavar="OUT.lowbit", help="The bundle to write.")]
OPTIONS = {field.name: field for field in dataclasses.fields(Options)}


def compile(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="An .onnx file, a folder in the Hugging Face layout, or a model on the hub as"
            " hf://OWNER/REPO or hf://OWNER/REPO/PATH.onnx.",
        ),
    ],
    output: Output,
    **options: Any,
) -> None:
    """Compile a model into a small .lowbit bundle.

    It reports the bundle's size, error and speed. Where rounding would cost too much accuracy, it widens
    layers, which means that it stores them at a higher precision.
    """
    from lowbit.cli.benchmarking.speed import describe_speed
    from lowbit.cli.display import console, print_report, showing_progress
    from lowbit.compiler.pipeline import CompileRequest
    from lowbit.report.text import printable

    request = CompileRequest.of(source, **options)
    with showing_progress() as progress:
        report = request.compile(output, progress)
    print_report(output, report)
    console().print(f"\n{printable(describe_speed(output, source, report.source_bytes))}", soft_wrap=True)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    option = Option(flag(field.name), metavar=field.metadata["metavar"], help=field.metadata["help"])
    kind: Any = Annotated[field.metadata["kind"] | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=kind
    )


# Typer reads a command's options from its signature.
*_declared, _ = inspect.signature(compile).parameters.values()
_generated = map(_parameter, OPTIONS.values())
compile.__signature__ = inspect.Signature([*_declared, *_generated])  # type: ignore[attr-defined]
