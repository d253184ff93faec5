"""``lowbit export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A .lowbit file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The ONNX file to write.")],
) -> None:
    """Convert a bundle to standard ONNX.

    The weights stay compressed in the file, and ordinary operators decode them.
    """
    from lowbit.bundle.reader import open_bundle
    from lowbit.compiler.export import export_bundle
    from lowbit.report.text import printable, readable_bytes

    opened = open_bundle(bundle)
    for path in export_bundle(opened, output):
        print(printable(f"{path}: {readable_bytes(path.stat().st_size)}"))
    if names := [spec.name for spec in opened.manifest.variables]:
        print(f"The variables {names} became constants, with their compiled values.")
