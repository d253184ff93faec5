"""Reports and progress on a terminal. Names come from models, so nothing is read as markup."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from lowbit.bundle.reader import Bundle
from lowbit.report import text
from lowbit.report.data import LayerReport, Report, read_report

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
        table.add_row(*(Text(text.printable(cell)) for cell in row))
    if table.row_count:
        console().print("", table)


def print_report(path: Path, report: Report) -> None:
    before, after = report.source_bytes, report.bundle_bytes
    share = f" ({text.percent(after / before)})" if after < before else ""
    sizes = f"{text.readable_bytes(before)} -> {text.readable_bytes(after)}{share}"
    console().print(f"{path}: {report.label}, {sizes}", style="bold", soft_wrap=True)
    by_format, by_reason = defaultdict(list), defaultdict(list)
    for layer in report.layers:
        by_format[layer.format].append(layer)
        if layer.reason:
            by_reason[f"{layer.format}: {layer.reason}"].append(layer)
    print_table(("Format", "Layers", "Before", "After"), map(_totals, by_format.values()))
    print_table(text.OUTPUT_HEADINGS, map(text.output_cells, report.outputs))
    console().print(text.describe_evidence(report), soft_wrap=True)
    reasons = [(_some_names(layers), why) for why, layers in by_reason.items()]
    print_table((text.EXCEPTIONS_HEADING, "Why"), reasons)
    for note in report.notes:
        console().print(f"\n{text.printable(note)}", style="yellow", soft_wrap=True)


def print_bundle(bundle: Bundle) -> None:
    report = read_report(bundle)
    print_report(bundle.path, report)
    print_table(text.LAYER_HEADINGS, map(text.layer_cells, report.layers))
    print_table(text.TENSOR_HEADINGS, text.tensor_rows(bundle.manifest))
    console().print(f"\n{text.describe_bundle(bundle)}")


def print_json(bundle: Bundle) -> None:
    def fields(record: object, *names: str) -> dict[str, object]:
        return {name: getattr(record, name) for name in names}

    whole = {
        "digest": bundle.digest,
        **fields(bundle.manifest, "format_version", "producer", "inputs", "outputs"),
        **fields(bundle.manifest, "batchable", "token_axes", "task"),
        "variables": [fields(v, "name", "format", "shape", "placement") for v in bundle.manifest.variables],
        "report": read_report(bundle),
    }
    print(msgspec.json.format(msgspec.json.encode(whole)).decode())


def _totals(layers: Sequence[LayerReport]) -> tuple[str, ...]:
    before, after = sum(x.source_bytes for x in layers), sum(x.stored_bytes for x in layers)
    return layers[0].format, str(len(layers)), text.readable_bytes(before), text.readable_bytes(after)


def _some_names(layers: Sequence[LayerReport]) -> str:
    more = f" and {len(layers) - _NAMES_SHOWN} more" if len(layers) > _NAMES_SHOWN else ""
    return ", ".join(layer.name for layer in layers[:_NAMES_SHOWN]) + more
