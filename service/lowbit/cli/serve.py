"""``lowbit serve``. Its options are generated from the settings, so that each is declared once."""

import dataclasses
import inspect
import os
from typing import Annotated, Any

import typer

from lowbit.errors import InvalidInputError
from lowbit.serving.settings import OPTIONS, Bytes, make_settings, parse_bytes, split_paths


def serve(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="A model on the Hugging Face hub as hf://OWNER/REPO, a .lowbit file, or a folder of such"
            " files. The default is the colon-separated list in LOWBIT_PATHS.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Serve models over HTTP and gRPC.

    OpenAI's, Cohere's, Triton's and KServe's clients can call them. Open the server's address in a browser to
    see their status. A SIZE may have a unit, as in 64MB or 2GiB.
    """
    settings = make_settings(**options)

    from lowbit.serving.telemetry.logs import configure_logging
    from lowbit.serving.telemetry.tracing import drop_missing_propagators

    configure_logging(settings.server.log_format)
    drop_missing_propagators()

    from lowbit.api.server import run_server
    from lowbit.serving.storage.hub_models import served_paths

    given = paths or split_paths(os.environ.get("LOWBIT_PATHS", ""))
    found = served_paths(given, settings.repository.data_dir, settings.compiles)
    run_server(make_settings(paths=found, **options))


def _parse_port(default: int | None, value: str | int) -> int | None:
    # Kubernetes sets LOWBIT_PORT=tcp://... in every pod beside a Service named lowbit.
    if str(value).startswith("tcp://"):
        return default
    try:
        return int(value)
    except ValueError as error:
        raise typer.BadParameter(f"{value!r} is not a port; give a number such as 8000.") from error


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
        details = {"parser": lambda value: _parse_port(default, value), "metavar": "PORT"}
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
