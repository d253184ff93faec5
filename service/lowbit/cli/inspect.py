"""``lowbit inspect``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from lowbit.bundle.reader import Bundle


def inspect(
    bundle: Annotated[Path, Argument(help="A .lowbit file.")],
    as_json: Annotated[bool, Option("--json", help="Print the signature and the report as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report, with charts, as one web page.")
    ] = None,
) -> None:
    """Check a bundle against its checksums, and show its inputs, outputs, size and error."""
    from lowbit.bundle.files import derived_file
    from lowbit.bundle.reader import open_bundle
    from lowbit.report.page import render_page

    opened = open_bundle(bundle)
    if html:
        with derived_file(html, opened.path) as file:
            file.write(render_page(opened, bundle.name).encode())
    if as_json:
        _print_json(opened)
    else:
        _print_tables(opened)


def _print_json(bundle: "Bundle") -> None:
    import msgspec

    from lowbit.report.data import read_report

    def fields(record: object, *names: str) -> dict[str, object]:
        return {name: getattr(record, name) for name in names}

    whole = {
        "digest": bundle.digest,
        **fields(bundle.manifest, "format_version", "producer", "inputs", "outputs", "batchable"),
        "variables": [fields(v, "name", "format", "shape", "placement") for v in bundle.manifest.variables],
        "report": read_report(bundle),
    }
    print(msgspec.json.format(msgspec.json.encode(whole)).decode())


def _print_tables(bundle: "Bundle") -> None:
    from lowbit.cli.display import console, print_report, print_table
    from lowbit.report import text as wording
    from lowbit.report.data import read_report

    report = read_report(bundle)
    print_report(bundle.path, report)
    print_table(wording.LAYER_HEADINGS, map(wording.layer_cells, report.layers))
    print_table(wording.TENSOR_HEADINGS, wording.tensor_rows(bundle.manifest))
    console().print(f"\n{wording.describe_bundle(bundle)}")
