"""``lowbit example``."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lowbit.cli.compile import OPTIONS, Output

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Build a small example model.")

Count = Annotated[int, Option(min=1)]
Pair = Annotated[str, Option(metavar="N|H,W", help="One number, or one each for height and width.")]
Batch = Annotated[int | None, Option(min=1, help="Fix the batch size. By default, any size works.")]
Placement = Annotated[
    str, Option(help="Where a server keeps the variables: replicated, sharded, remote or remote_sharded.")
]
Exact = Annotated[bool, Option("--exact", help=OPTIONS["exact"].metadata["help"])]
Seed = Annotated[int, Option(min=0, help="The seed for the random weights.")]


@app.command()
def conv_gelu(
    output: Output,
    weights: Annotated[
        Path | None, Option(metavar="FILE.npz", help="A file with W, as floats or as fp8 codes in uint8.")
    ] = None,
    batch: Batch = None,
    in_channels: Count = 10,
    out_channels: Count = 20,
    height: Count = 5,
    width: Count = 5,
    kernel: Pair = "3",
    stride: Pair = "1",
    padding: Pair = "0",
    dilation: Pair = "1",
    groups: Annotated[int, Option(min=1, help="How many groups the channels form.")] = 1,
    log2_scale: Annotated[int, Option(help="Multiply the convolution by 2 to this power.")] = 1,
    fp8_format: Annotated[str, Option(help="The fp8 format of x and W.")] = "e4m3fnuz",
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """A convolution in fp8, followed by GELU.

    It computes y = GELU(conv(x, W) * 2^log2_scale). You can replace W and log2_scale while it is served.
    """
    _build("conv_gelu", **locals())


@app.command()
def matmul_add(
    output: Output,
    batch: Batch = None,
    channels: Count = 4,
    rows: Count = 8,
    depth: Count = 16,
    columns: Count = 8,
) -> None:
    """A matrix product and a sum, with no weights.

    It computes B = X @ Y + A. X has the shape [batch, channels, rows, depth], and Y has the shape
    [batch, channels, depth, columns].
    """
    _build("matmul_add", **locals())


@app.command()
def int4_linear(
    output: Output,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="A file with the float matrix W, or with packed, scale and bias."),
    ] = None,
    in_features: Count = 4096,
    out_features: Count = 4096,
    group_size: Annotated[int, Option(help="How many weights share a scale and bias.")] = 64,
    exact: Exact = False,
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """A linear layer with 4-bit weights.

    It computes y = x @ W.T. You can replace W while it is served.
    """
    _build("int4_linear", **locals())


@app.command()
def int8_linear(
    output: Output,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="A file with the float matrix W, or with codes and scale."),
    ] = None,
    in_features: Count = 4096,
    out_features: Count = 4096,
    exact: Exact = False,
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """A linear layer with 8-bit weights.

    It computes y = x @ W.T. You can replace W while it is served.
    """
    _build("int8_linear", **locals())


def _build(name: str, output: Path, **arguments: Any) -> None:
    from lowbit import examples
    from lowbit.cli.display import print_report

    print_report(output, getattr(examples, name)(**arguments).compile(output))
