"""lowbit's own operators. Images are channels-last, and inputs are rounded with a scale for each row."""

from lowbit.runtime.analysis.facts import AxisMap, Fact, Node, aligned, broadcast, keeping
from lowbit.runtime.analysis.rules.elementwise import broadcasting, unary
from lowbit.runtime.analysis.rules.layers import along, per_item, windowed

_RESIDUAL, _MASK, _ROUNDED = 3, 3, 4


def _matmul(node: Node) -> Fact:
    x = node.shape()
    maps: dict[int, AxisMap] = {i: keeping(len(x), [len(x) - 1]) for i in (0, _ROUNDED) if node.has(i)}
    maps |= {i: aligned(len(node.shape(i)), len(x)) for i in (2, _RESIDUAL) if node.has(i)}
    return node.result((*x[:-1], node.attribute("columns")), maps)


def _conv(node: Node) -> Fact:
    batch, *image, _ = node.shape()
    shape = (batch, *windowed(node, image, node.attribute("kernel_shape")), node.attribute("columns"))
    maps: dict[int, AxisMap] = {_RESIDUAL: keeping(4)} if node.has(_RESIDUAL) else {}
    return node.result(shape, {0: keeping(4, (1, 2, 3)), **maps})


def _pool(node: Node) -> Fact:
    batch, *image, channels = node.shape()
    pooled = (
        [1, 1] if node.attribute("whole_image") else windowed(node, image, node.attribute("kernel_shape"))
    )
    return per_item(node, (batch, *pooled, channels))


def _gather(node: Node) -> Fact:
    indices = node.shape(1)
    return node.result((*indices, node.attribute("depth")), {1: keeping(len(indices))})


def _layer_norm(node: Node) -> Fact:
    summed = [index for index in (0, _RESIDUAL) if node.has(index)]
    shape = broadcast(*map(node.shape, summed))
    return node.result(shape, {i: [*aligned(len(node.shape(i)), len(shape))[:-1], None] for i in summed})


def _attention(node: Node) -> Fact:
    """Queries, keys, values and the result are [batch, length, heads, size]; the mask has heads first."""
    query, key, value = map(node.shape, range(3))
    mask = node.shape(_MASK) if node.has(_MASK) else ()
    stacks = ((each[0], each[2], 1) for each in (key, value))
    batch, heads, length = broadcast((query[0], query[2], query[1]), *stacks, mask[:-1])
    maps: dict[int, AxisMap] = {0: [0, 1, 2, None], 1: [0, None, 2, None], 2: [0, None, 2, 3]}
    if node.has(_MASK):
        maps[_MASK] = [0, 2, 1, None][4 - len(mask) :]
    return node.result((batch, length, heads, value[3]), maps)


RULES = {
    "Attention": _attention,
    "Conv": _conv,
    "Decode": lambda node: Fact((node.attribute("columns"), node.attribute("depth"))),
    "Gather": _gather,
    "LayerNorm": _layer_norm,
    "MatMul": _matmul,
    "Mul": broadcasting,
    "Pool": _pool,
    "RoundFp8": unary,
    # Only MatMul reads its bytes, as the rows that they stand for.
    "RoundRows": lambda node: along(node, [len(node.shape()) - 1]),
}
