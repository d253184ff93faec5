"""``lowbit inspect``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def inspect(
    bundle: Annotated[Path, Argument(help="A .lowbit file.")],
    as_json: Annotated[bool, Option("--json", help="Print the signature and the report as JSON.")] = False,
) -> None:
    """Check a bundle against its checksums, and show its inputs, outputs, size and error."""
    import msgspec
    from rich.filesize import decimal as readable_bytes

    from lowbit.bundle.reader import open_bundle
    from lowbit.bundle.report import read_report
    from lowbit.bundle.signature import describe_shape
    from lowbit.bundle.wording import figure
    from lowbit.cli.display import console, print_report, print_table

    opened = open_bundle(bundle)
    manifest, report = opened.manifest, read_report(opened)
    if as_json:
        variables = [
            {key: getattr(spec, key) for key in ("name", "format", "shape", "placement")}
            for spec in manifest.variables
        ]
        described = {
            key: getattr(manifest, key)
            for key in ("format_version", "producer", "inputs", "outputs", "batchable")
        }
        whole = {"digest": opened.digest, **described, "variables": variables, "report": report}
        print(msgspec.json.format(msgspec.json.encode(whole)).decode())
        return
    print_report(bundle, report)
    print_table(
        ("Layer", "Read by", "Shape", "Format", "Size", "Weight error", "Output error"),
        (
            (
                x.name,
                ", ".join(x.operators),
                str(list(x.shape)),
                x.format,
                readable_bytes(x.stored_bytes),
                figure(x.relative_error),
                figure(x.output_error),
            )
            for x in report.layers
        ),
    )
    tensors = [
        *(("input", spec.name, spec.dtype, describe_shape(spec)) for spec in manifest.inputs),
        *(("output", spec.name, spec.dtype, describe_shape(spec)) for spec in manifest.outputs),
        *((f"{v.placement} variable", v.name, v.format, str(list(v.shape))) for v in manifest.variables),
    ]
    print_table(("Tensor", "Name", "Type", "Shape"), tensors)
    batching = "Requests can be batched" if manifest.batchable else "Requests are run one at a time"
    console().print(f"\n{batching}. Written by {manifest.producer}; digest {opened.digest[:16]}.")
