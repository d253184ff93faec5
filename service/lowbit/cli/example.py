"""``lowbit example``."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lowbit.cli.compile import OPTIONS, Output

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Build one of the built-in models.")

Count = Annotated[int, Option(min=1)]
Pair = Annotated[str, Option(metavar="N|H,W")]
Batch = Annotated[int | None, Option(min=1, help="Fix the first axis, which otherwise takes any size.")]
Placement = Annotated[str, Option(help="Of the variables: replicated, sharded, remote or remote_sharded.")]
Exact = Annotated[bool, Option("--exact", help=OPTIONS["exact"].metadata["help"])]
Seed = Annotated[int, Option(min=0, help="For the random weights.")]


@app.command()
def conv_gelu(
    output: Output,
    weights: Annotated[
        Path | None, Option(metavar="FILE.npz", help="W, as floats or as uint8 fp8 codes.")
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
    groups: Count = 1,
    log2_scale: int = 1,
    fp8_format: str = "e4m3fnuz",
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """y = GELU(conv(x, W) * 2^log2_scale) in fp8, with the variables W and log2_scale."""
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
    """B = X @ Y + A, with X of [batch, channels, rows, depth] and Y of [batch, channels, depth, columns]."""
    _build("matmul_add", **locals())


@app.command()
def int4_linear(
    output: Output,
    weights: Annotated[
        Path | None, Option(metavar="FILE.npz", help="A float matrix W, or packed, scale and bias.")
    ] = None,
    in_features: Count = 4096,
    out_features: Count = 4096,
    group_size: int = 64,
    exact: Exact = False,
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """y = x @ W.T, with the 4-bit variable W."""
    _build("int4_linear", **locals())


@app.command()
def int8_linear(
    output: Output,
    weights: Annotated[
        Path | None, Option(metavar="FILE.npz", help="A float matrix W, or codes and scale.")
    ] = None,
    in_features: Count = 4096,
    out_features: Count = 4096,
    exact: Exact = False,
    placement: Placement = "sharded",
    seed: Seed = 0,
) -> None:
    """y = x @ W.T, with the 8-bit variable W."""
    _build("int8_linear", **locals())


def _build(name: str, output: Path, **arguments: Any) -> None:
    from lowbit import examples
    from lowbit.cli.display import print_report

    print_report(output, getattr(examples, name)(**arguments).compile(output))
