"""Markdown tables, and the marked sections of docs/benchmarks.md that hold them."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from lowbit.runtime.cpu import cpu_name

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """A table whose headings are the first row's keys, padded so that it also reads well in a terminal."""
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]}
    lines = [{key: key for key in widths}, {key: "-" * width for key, width in widths.items()}, *rows]
    return "\n".join(
        "| " + " | ".join(line[key].ljust(width) for key, width in widths.items()) + " |" for line in lines
    )


def describe_machine() -> str:
    """The CPU, the kernels that lowbit chose for it, and the version of ONNX Runtime."""
    from lowbit.kernels.library import active_isa  # Late, since it maps a library that workers share.

    return f"{cpu_name()}, lowbit's `{active_isa()}` kernels, ONNX Runtime {version('onnxruntime')}"


def write_section(name: str, body: str, page: Path = PAGE) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- /NAME -->`, or else append the section."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    text = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    if start not in text:
        text += f"\n{start}\n{end}\n"
    before, rest = text.split(start, 1)
    if end not in rest:
        raise SystemExit(f"{page} has {start} without {end} after it; put that line back.")
    page.write_text(f"{before}{start}\n{body}\n{end}{rest.split(end, 1)[1]}", encoding="utf-8")
