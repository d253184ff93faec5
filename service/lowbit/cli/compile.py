"""``lowbit compile``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Output = Annotated[Path, Option("--output", "-o", metavar="OUT.lowbit", help="The bundle to write.")]
Exact = Annotated[
    bool, Option("--exact", help="fp32 arithmetic on the decoded weights: no integer fast paths.")
]


def compile(
    source: Annotated[str, Argument(help="An .onnx file, or hf://OWNER/REPO/PATH.onnx.")],
    output: Output,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|fp16|fp8|int4",
            help="How weights are stored: fp16, or with --max-error int4 upwards.",
        ),
    ] = None,
    fp8_format: Annotated[
        str | None, Option(metavar="FORMAT", help="e4m3fnuz (the default), e5m2fnuz, e4m3fn or e5m2.")
    ] = None,
    group_size: Annotated[
        int, Option(metavar="16|32|64|128|256", help="int4 weights that share a scale.")
    ] = 64,
    activations: Annotated[
        str | None, Option(metavar="fp8", help="Also round the inputs of Conv, MatMul and Gemm to fp8.")
    ] = None,
    exact: Exact = False,
    calibration: Annotated[
        Path | None,
        Option(
            metavar="DATA", help="Sample inputs: an .npz with an array for each input, an .npy, or a folder."
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        Option(
            metavar="E",
            help="Widen layers until each output's relative error is at most E. Needs --calibration.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave matching nodes or weights in fp32.")
    ] = None,
    variable: Annotated[
        list[str] | None,
        Option(metavar="NAME[=PLACEMENT]", help="A weight that can be read and replaced while serving."),
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1,3,224,224", help="Fix an input's shape; -1 leaves a size free."),
    ] = None,
    passes: Annotated[
        list[str] | None, Option("--pass", metavar="NAME", help="Also run an opt-in pass.")
    ] = None,
    skip_pass: Annotated[list[str] | None, Option(metavar="NAME", help="Leave a pass out.")] = None,
) -> None:
    """Compile an ONNX model into a bundle, and report its size and error."""
    from lowbit.cli.display import print_report, showing_progress
    from lowbit.compiler.job import Job
    from lowbit.compiler.options import parse_options
    from lowbit.compiler.pipeline import run_job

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
    with showing_progress() as progress:
        report = run_job(Job(source, output, options, progress, calibration))
    print_report(output, report)
