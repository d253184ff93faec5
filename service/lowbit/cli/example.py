"""``lowbit example``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lowbit.cli.compile import Exact, Output
from lowbit.errors import InvalidInputError

if TYPE_CHECKING:
    from lowbit.examples import Arrays, Example

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Build one of the built-in models.")

Count = Annotated[int, Option(min=1)]
Pair = Annotated[str, Option(metavar="N|H,W")]
Batch = Annotated[int | None, Option(min=1, help="Fix the first axis, which otherwise takes any size.")]
Placement = Annotated[str, Option(help="Of the variables: replicated, sharded, remote or remote_sharded.")]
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
    from lowbit import examples

    example = examples.conv_gelu(
        weights=_read(weights),
        batch=batch,
        in_channels=in_channels,
        out_channels=out_channels,
        image=(height, width),
        kernel=_pair("--kernel", kernel, least=1),
        strides=_pair("--stride", stride, least=1),
        padding=_pair("--padding", padding, least=0),
        dilations=_pair("--dilation", dilation, least=1),
        groups=groups,
        log2_scale=log2_scale,
        fp8_format=fp8_format,
        placement=placement,
        seed=seed,
    )
    _build(example, output)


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
    from lowbit import examples

    _build(
        examples.matmul_add(batch=batch, channels=channels, rows=rows, depth=depth, columns=columns), output
    )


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
    from lowbit import examples

    example = examples.int4_linear(
        weights=_read(weights),
        in_features=in_features,
        out_features=out_features,
        group_size=group_size,
        exact=exact,
        placement=placement,
        seed=seed,
    )
    _build(example, output)


def _read(path: Path | None) -> "Arrays | None":
    from lowbit.compiler.frontend.arrays import read_arrays

    return None if path is None else read_arrays(path)


def _pair(option: str, text: str, least: int) -> tuple[int, int]:
    parts = [part.strip() for part in text.replace("x", ",").split(",")]
    if len(parts) > 2 or not all(part.isdecimal() and int(part) >= least for part in parts):
        raise InvalidInputError(
            f"{option} is {text!r}; give one or two integers of at least {least}, as in 3,3."
        )
    return int(parts[0]), int(parts[-1])


def _build(example: "Example", output: Path) -> None:
    from lowbit.cli.display import print_report

    print_report(output, example.compile(output))
