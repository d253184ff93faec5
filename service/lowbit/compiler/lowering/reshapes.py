"""Replaces the arithmetic before a Reshape with a constant, which spares half a dozen nodes in each run.

before: Reshape(x, Concat(Shape(x)[0], Shape(x)[1], 12, 32))
after:  Reshape(x, [0, 0, 12, 32])
"""

from lowbit.compiler.graph import Builder, attribute, constant, is_op, nodes, operand
from lowbit.compiler.lowering.sizes import evaluate, sizes_of

_SAME_AS_THE_INPUT = 0


def fix_reshape_targets(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not is_op(node, "Reshape") or constant(operand(node, 1)) is not None:
            continue
        target, own = evaluate(operand(node, 1)), sizes_of(operand(node, 0)) or []
        if not target or (0 in target and attribute(node, "allowzero", 0)):
            continue
        fixed = [
            _SAME_AS_THE_INPUT if not isinstance(size, int) and own[axis : axis + 1] == [size] else size
            for axis, size in enumerate(target)
        ]
        numbers = [size for size in fixed if isinstance(size, int)]
        if len(numbers) == len(target):
            node.replace_input_with(1, builder.integers(numbers))
            node.attributes.pop("allowzero", None)
