"""Rewrites of the fp32 graph, one a file. Each keeps the model's results, to within float rounding.

A pass is imported when it runs, so that a server can check the names without loading the compiler.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowbit.compiler.options import Options
from lowbit.errors import InvalidInputError

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[["ir.Model"], None]
    by_default: bool = True


def _in_module(name: str, by_default: bool = True) -> Pass:
    return Pass(name, lambda model: importlib.import_module(f"{__name__}.{name}").run(model), by_default)


PASSES = (
    _in_module("opset_upgrade"),
    _in_module("constant_folding"),
    _in_module("tie_weights"),
    _in_module("gelu_pattern"),
    _in_module("int64_to_int32", by_default=False),
)


def chosen_passes(options: Options) -> list[Pass]:
    known = [each.name for each in PASSES]
    for name in (*options.passes, *options.skip_pass):
        if name not in known:
            raise InvalidInputError(f"There is no pass {name!r}; choose from {', '.join(known)}.")
        if name in options.passes and name in options.skip_pass:
            raise InvalidInputError(f"The pass {name!r} is both asked for and skipped; drop one.")
    return [
        each
        for each in PASSES
        if (each.by_default or each.name in options.passes) and each.name not in options.skip_pass
    ]
