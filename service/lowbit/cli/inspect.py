"""``lowbit inspect``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def inspect(
    bundle: Annotated[Path, Argument(help="A .lowbit file.")],
    as_json: Annotated[bool, Option("--json", help="Print the signature and the report as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report, with charts, as one web page.")
    ] = None,
) -> None:
    """Check a bundle against its checksums, and show its inputs, outputs, size and error."""
    import msgspec

    from lowbit.bundle.files import derived_file
    from lowbit.bundle.reader import open_bundle
    from lowbit.cli.display import print_bundle, print_json
    from lowbit.report.page import render_page
    from lowbit.runtime.session import reason_to_distrust_batching

    opened = open_bundle(bundle)
    if reason_to_distrust_batching(opened):
        opened = replace(opened, manifest=msgspec.structs.replace(opened.manifest, batchable=False))
    if html:
        with derived_file(html, opened.path) as file:
            file.write(render_page(opened, bundle.name).encode())
    (print_json if as_json else print_bundle)(opened)
