"""Rules for Reshape. A constant target spares half a dozen nodes in each run.

before: Reshape(x, Concat(Shape(x)[0], Shape(x)[1], 12, 32))    Reshape(Flatten(x), [-1, 8])
after:  Reshape(x, [0, 0, 12, 32])                              Reshape(x, [-1, 8])
"""

import onnx_ir as ir

from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import Builder, attribute, constant, operand, producer
from lowbit.runtime.analysis.sizes import is_count

_SAME_AS_THE_INPUT, _THE_REST = 0, -1


def _skip_earlier_reshape(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    earlier = producer(operand(node, 0), "Flatten", "Reshape", "Squeeze", "Unsqueeze")
    target = constant(operand(node, 1))
    if not earlier or target is None or _SAME_AS_THE_INPUT in target:
        return False
    node.replace_input_with(0, operand(earlier, 0))
    return True


def _fix_target(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    x, target = facts.get(operand(node, 0)), facts.get(operand(node, 1))
    if not (x and target) or target.values is None or constant(operand(node, 1)) is not None:
        return False
    sizes, own = list(target.values.flat), x.shape or ()
    if 0 in sizes and attribute(node, "allowzero", 0):
        return False
    fixed = [
        size if isinstance(size, int) else _SAME_AS_THE_INPUT if own[axis : axis + 1] == (size,) else None
        for axis, size in enumerate(sizes)
    ]
    # Beside a size that may be 0, the rest could not be worked out.
    is_rest_known = sum(size is None or size <= 0 for size in fixed) == 1 and all(map(is_count, sizes))
    if None in fixed and not is_rest_known:
        return False
    node.replace_input_with(1, builder.integers([_THE_REST if size is None else size for size in fixed]))
    node.attributes.pop("allowzero", None)
    return True


RULES = ((("Reshape",), _fix_target), (("Reshape",), _skip_earlier_reshape))
