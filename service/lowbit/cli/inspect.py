"""``lowbit inspect``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def inspect(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A .lowbit file.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report, with charts, as one web page.")
    ] = None,
) -> None:
    """Verify a bundle, and show its inputs, outputs, size and error."""
    import msgspec

    from lowbit.bundle.files import derived_file
    from lowbit.bundle.reader import open_bundle
    from lowbit.cli.display import print_bundle, print_json
    from lowbit.report.page import render_page
    from lowbit.runtime.session import reason_to_distrust_batching

    opened = open_bundle(bundle)
    if reason_to_distrust_batching(opened):
        unbatched = msgspec.structs.replace(opened.manifest, batchable=False, token_axes=None)
        opened = replace(opened, manifest=unbatched)
    if html:
        with derived_file(html, opened.path) as file:
            file.write(render_page(opened, bundle.name).encode())
    (print_json if as_json else print_bundle)(opened)
