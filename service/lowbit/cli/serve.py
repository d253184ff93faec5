"""``lowbit serve``. Its options are generated from the settings, so that each is declared once."""

import dataclasses
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from lowbit.errors import InvalidInputError
from lowbit.serving.settings import OPTIONS, Bytes, make_settings, parse_bytes


def serve(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            envvar="LOWBIT_PATHS",
            help="Bundles, or folders of NAME.lowbit and NAME/VERSION.lowbit. With none, only uploads.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Serve bundles over HTTP and gRPC, with the Open Inference Protocol."""
    settings = make_settings(paths=tuple(paths or ()), **options)

    from lowbit.api.server import run_server

    run_server(settings)


def _parse_port(default: int | None, value: str | int) -> int | None:
    # Kubernetes sets LOWBIT_PORT=tcp://... in every pod beside a Service named lowbit.
    return default if str(value).startswith("tcp://") else int(value)


def _parse_size(value: str | int) -> int:
    try:
        return parse_bytes(str(value))
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from error


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    details: dict[str, Any] = {}
    kind: Any = field.type
    default: Any = field.default
    if field.name in ("port", "grpc_port"):
        details = {"parser": lambda value: _parse_port(field.default, value), "metavar": "PORT"}
    elif kind in (Bytes, Bytes | None):
        details = {"parser": _parse_size, "metavar": "SIZE"}
        kind = int | None
        default = default and (f"{default >> 20}MiB" if default >> 20 else f"{default >> 10}KiB")
    option = typer.Option(
        "--" + field.name.replace("_", "-"),
        envvar=f"LOWBIT_{field.name.upper()}",
        help=field.metadata["help"],
        **details,
    )
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


# Typer reads a command's options from its signature. pydantic-settings would need a second argument parser,
# and would slow every command's start by importing pydantic.
serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.signature(serve).parameters["paths"],
        *(_parameter(field) for field in OPTIONS.values() if field.metadata),
    ]
)
