"""Rewrites of the fp32 graph, one a file. Each keeps the model's results, to within float rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from lowbit.compiler.options import Options
from lowbit.compiler.passes import (
    constant_folding,
    gelu_pattern,
    int64_to_int32,
    opset_upgrade,
    tie_weights,
)
from lowbit.errors import InvalidInputError


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[ir.Model], None]
    by_default: bool = True


PASSES = (
    Pass("opset_upgrade", opset_upgrade.run),
    Pass("constant_folding", constant_folding.run),
    Pass("tie_weights", tie_weights.run),
    Pass("gelu_pattern", gelu_pattern.run),
    Pass("int64_to_int32", int64_to_int32.run, by_default=False),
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
