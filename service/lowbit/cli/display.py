"""Reports and progress on a terminal. Names come from models, so nothing is read as markup."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from lowbit.report.data import LayerReport, Report
from lowbit.report.text import (
    OUTPUT_HEADINGS,
    describe_evidence,
    output_cells,
    percent,
    printable,
    readable_bytes,
)

_PIPE_COLUMNS = 160
_NAMES_SHOWN = 3


def console() -> Console:
    width = None if Console().is_terminal else _PIPE_COLUMNS
    return Console(markup=False, highlight=False, emoji=False, width=width)


@contextmanager
def showing_progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, and elsewhere a line for each stage; both on standard error."""
    errors = Console(stderr=True, markup=False, highlight=False)
    columns = (TextColumn("{task.description:28}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def show(stage: str, fraction: float) -> None:
            if not errors.is_terminal and stage != bar.tasks[0].description:
                errors.print(f"{stage}...")
            bar.update(task, description=stage, completed=fraction)

        yield show


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        console().print("", table)


def print_report(path: Path, report: Report) -> None:
    share = (
        f" ({percent(report.bundle_bytes / report.source_bytes)})"
        if report.bundle_bytes < report.source_bytes
        else ""
    )
    sizes = f"{readable_bytes(report.source_bytes)} -> {readable_bytes(report.bundle_bytes)}{share}"
    console().print(f"{path}: {report.precision}, {sizes}", style="bold", soft_wrap=True)
    print_table(
        ("Format", "Layers", "Before", "After"),
        (
            (
                name,
                str(len(layers)),
                *(
                    readable_bytes(sum(getattr(x, size) for x in layers))
                    for size in ("source_bytes", "stored_bytes")
                ),
            )
            for name, layers in _grouped(report.layers, lambda layer: layer.format).items()
        ),
    )
    print_table(OUTPUT_HEADINGS, map(output_cells, report.outputs))
    console().print(describe_evidence(report), soft_wrap=True)
    reasons = _grouped(
        (layer for layer in report.layers if layer.reason), lambda x: f"{x.format}: {x.reason}"
    )
    print_table(
        ("Left alone or handled apart", "Why"),
        ((_some_names(layers), why) for why, layers in reasons.items()),
    )
    for note in report.notes:
        console().print(f"\n{printable(note)}", style="yellow", soft_wrap=True)


def _grouped(
    layers: Iterable[LayerReport], key: Callable[[LayerReport], str]
) -> dict[str, list[LayerReport]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[key(layer)].append(layer)
    return groups


def _some_names(layers: Sequence[LayerReport]) -> str:
    more = f" and {len(layers) - _NAMES_SHOWN} more" if len(layers) > _NAMES_SHOWN else ""
    return ", ".join(layer.name for layer in layers[:_NAMES_SHOWN]) + more
