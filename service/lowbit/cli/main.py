"""The ``lowbit`` command. Commands import their work when they run, so that ``--help`` is quick."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from lowbit.cli import example
from lowbit.cli.bench import bench
from lowbit.cli.compile import compile
from lowbit.cli.eval import eval
from lowbit.cli.export import export
from lowbit.cli.inspect import inspect
from lowbit.cli.serve import serve
from lowbit.compiler.options import flag
from lowbit.errors import LowbitError, OptionError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (compile, serve, inspect, eval, bench, export):
    app.command()(command)
app.add_typer(example.app, name="example")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lowbit {importlib.metadata.version('lowbit')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile models into small files, called bundles, and serve them on CPUs.

    To start, try: lowbit serve hf://sentence-transformers/all-MiniLM-L6-v2
    """


def main() -> None:
    try:
        app(prog_name="lowbit")
    except OptionError as error:
        option, _, problem = str(error).partition(" ")
        sys.exit(f"error: {flag(option)} {problem}")
    except LowbitError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"error: Cannot use {error.filename}: {error.strerror}.")
