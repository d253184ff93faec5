"""The layers of a network: products, windows, normalisation, recurrence and signal processing."""

from collections.abc import Sequence

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import (
    AxisMap,
    Fact,
    Node,
    NotKnownError,
    aligned,
    broadcast,
    keeping,
    numbers,
)
from lowbit.runtime.analysis.rules.shapes import as_size
from lowbit.runtime.analysis.sizes import Size

_FIRST_OPSET_WITH_ONE_AXIS_SOFTMAX = 13
_FIRST_OPSET_WITH_RESIZE_REGION = 11


def per_item(node: Node, shape: Sequence[Size]) -> Fact:
    """The result of an operator that treats each item along its first operand's axis 0 alone."""
    return node.result(shape, {0: [0, *[None] * (len(node.shape()) - 1)]})


def along(node: Node, axes: Sequence[int]) -> Fact:
    return node.result(node.shape(), {0: keeping(len(node.shape()), axes)})


def _matmul(node: Node) -> Fact:
    right = 3 if node.op_type == "QLinearMatMul" else 1
    a, b = node.shape(0), node.shape(right)
    if any(
        sizes.product(node.shape(index)) != 1 for index in node.given if 0 < index <= 2 and index != right
    ):
        raise NotKnownError  # The left operand has a scale or zero point for each row.
    stack = broadcast(a[:-2], b[:-2])
    shape = (*stack, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    left_axes = [*aligned(len(a[:-2]), len(stack)), *([len(stack)] if len(a) > 1 else []), None]
    right_axes = [*aligned(len(b[:-2]), len(stack)), None, *([len(shape) - 1] if len(b) > 1 else [])]
    return node.result(shape, {0: left_axes, right: right_axes})


def _gemm(node: Node) -> Fact:
    maps: dict[int, AxisMap] = {
        0: [None, 0] if node.attribute("transA") else [0, None],
        1: [1, None] if node.attribute("transB") else [None, 1],
    }
    if node.has(2):
        maps[2] = aligned(len(node.shape(2)), 2)
    return node.result([node.shape(side)[maps[side].index(side)] for side in (0, 1)], maps)


def _einsum(node: Node) -> Fact:
    left, arrow, right = node.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [len(node.shape(i)) - len(term) + 3 if "..." in term else 0 for i, term in enumerate(terms)]
    digits = "0123456789"[: max(widths)]
    terms = [
        term.replace("...", digits[len(digits) - width :]) for term, width in zip(terms, widths, strict=True)
    ]
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    result = right.replace("...", digits) if arrow else digits + "".join(once)
    if any(len(set(term)) < len(term) for term in terms):
        raise NotKnownError
    found = [dict(zip(term, node.shape(index), strict=True)) for index, term in enumerate(terms)]
    shape = [broadcast(*((each[letter],) for each in found if letter in each))[0] for letter in result]
    maps = {i: [result.index(x) if x in result else None for x in term] for i, term in enumerate(terms)}
    return node.result(shape, maps)


def windowed(node: Node, image: Sequence[Size], window: Sequence[int]) -> list[Size]:
    """The sizes of a convolution's or a pool's result, apart from batch and channels."""
    count, mode, result = len(image), node.attribute("auto_pad") or "NOTSET", []
    strides, dilations = (node.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and node.attribute("pads")) or [0] * 2 * count
    rounds_up = node.attribute("ceil_mode", 0)
    for axis, size in enumerate(image):
        span, stride = (window[axis] - 1) * dilations[axis] + 1, strides[axis]
        slack = -1 if mode.startswith("SAME") else pads[axis] + pads[axis + count] - span
        is_plain = not (rounds_up and stride > 1) and not (mode.startswith("SAME") and dilations[axis] > 1)
        if is_plain and (slack, stride) == (-1, 1):
            result.append(size)
        elif is_plain and isinstance(size, int) and size + slack >= 0:
            result.append((size + slack) // stride + 1)
        else:  # Runtimes disagree on the last window, so only identical operators are taken to agree.
            kind = None if is_plain else (node.op_type, mode, span, pads[axis], rounds_up)
            result.append(sizes.opaque(("window", kind), size, slack, stride))
    return result


def _conv(node: Node) -> Fact:
    x, w = node.shape(0), node.shape(3 if node.op_type == "QLinearConv" else 1)
    return per_item(node, (x[0], w[0], *windowed(node, x[2:], numbers(w[2:]))))


def _conv_transpose(node: Node) -> Fact:
    x, w = node.shape(0), node.shape(1)
    image = (sizes.fresh(sizes.varies(size) or not node[1].is_shared) for size in x[2:])
    return per_item(node, (x[0], sizes.multiply(w[1], node.attribute("group", 1)), *image))


def _pool(node: Node) -> Fact:
    """MaxPool's second result counts positions across the whole batch, so it is left unknown."""
    x = node.shape()
    is_global = node.op_type.startswith("Global")
    image = [1] * len(x[2:]) if is_global else windowed(node, x[2:], node.attribute("kernel_shape"))
    return node.result((*x[:2], *image), {0: keeping(len(x), range(2, len(x)))})


def _resize(node: Node) -> Fact:
    old = node.shape()
    shape, axes = list(old), [range(len(old))[axis] for axis in node.attribute("axes") or range(len(old))]
    mode = node.attribute("coordinate_transformation_mode", "")
    if mode.startswith("tf_") or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotKnownError
    # Interpolation reads a neighbour even at a weight of 0, and would pass its NaN on; but not across images.
    blended = [] if node.attribute("mode", "nearest") == "nearest" else list(range(len(old) > 3, len(old)))
    at = 2 if node.op_type == "Resize" and node.opset >= _FIRST_OPSET_WITH_RESIZE_REGION else 1
    if node.has(3) and node.shape(3) != (0,):
        for axis, size in zip(axes, node.target(3), strict=True):
            shape[axis] = as_size(size)
        resized = [axis for axis, size in enumerate(shape) if size != old[axis]]
        return node.result(shape, {0: keeping(len(old), [*resized, *blended])})
    scales = node[at].floats if node.has(at) else node.attribute("scales")
    if scales is None:
        raise NotKnownError
    scaled = {axis: float(scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1}
    for axis, scale in scaled.items():
        is_whole = scale.is_integer()
        shape[axis] = sizes.multiply(old[axis], int(scale)) if is_whole else sizes.opaque(scale, old[axis])
    return node.result(shape, {0: keeping(len(old), [*scaled, *blended])})


def _grid_sample(node: Node) -> Fact:
    x, grid = node.shape(0), node.shape(1)
    return node.result(
        (*x[:2], *grid[1:-1]),
        {0: keeping(len(x), range(1, len(x))), 1: keeping(len(grid), range(1, len(grid)))},
    )


def _softmax(node: Node) -> Fact:
    if node.opset >= _FIRST_OPSET_WITH_ONE_AXIS_SOFTMAX:
        return along(node, [node.axis(-1)])
    return along(node, range(node.axis(1), len(node.shape())))


def _layer_norm(node: Node) -> Fact:
    rank = len(node.shape())
    maps = {index: aligned(len(node.shape(index)), rank) for index in node.given[1:]}
    return node.result(node.shape(), {0: keeping(rank, range(node.axis(-1), rank)), **maps})


def _batch_norm(node: Node) -> Fact:
    if node.attribute("training_mode") or any(node.proto.output[1:]):
        return Fact(node.shape(), mixed=None if node[0].is_shared else node.reason("normalises across rows"))
    return per_item(node, node.shape())


def _recurrent(node: Node) -> list[Fact]:
    if node.attribute("layout"):
        raise NotKnownError
    (steps, batch, _), directions, width = node.shape(), node.shape(1)[0], node.shape(2)[-1]

    def maps(axis: int) -> dict[int, AxisMap]:
        state: AxisMap = [None, axis, None]
        found: dict[int, AxisMap] = {0: state, 4: [axis], 5: state, 6: state}
        return {index: axes for index, axes in found.items() if node.has(index)}

    states = (node.result((directions, batch, width), maps(1)) for _ in range(2))
    return [node.result((steps, directions, batch, width), maps(2)), *states]


def _spectrum(node: Node) -> Fact:
    x = node.shape()
    if node.op_type == "DFT":
        axis = (
            node.elements(2).item() if node.has(2) else node.attribute("axis", 1 if node.opset < 20 else -2)
        )
        if range(len(x))[numbers([axis])[0]] == 0:
            raise NotKnownError
    varies = any(map(sizes.varies, x[1:])) or not all(node[index].is_shared for index in node.given[1:])
    rank = len(x) if node.op_type == "DFT" else 4
    return per_item(node, (x[0], *(sizes.fresh(varies) for _ in range(rank - 1))))


def _attention(node: Node) -> Fact:
    query, value = node.shape(0), node.shape(2)
    width = value[-1]
    if len(query) == 3:
        width = sizes.multiply(
            sizes.divide(width, node.attribute("kv_num_heads")), node.attribute("q_num_heads")
        )
    maps: dict[int, AxisMap] = {i: [0, *[None] * (len(node.shape(i)) - 1)] for i in node.given if i != 3}
    if node.has(3):
        maps[3] = [0, None, None, None][4 - len(node.shape(3)) :]
    return node.result((*query[:-1], width), maps)


def _rotary_embedding(node: Node) -> Fact:
    batched = (0, 3) if node.has(3) else (0, 1, 2)
    return node.result(node.shape(), {i: [0, *[None] * (len(node.shape(i)) - 1)] for i in batched})


def _cumulative(node: Node) -> Fact:
    return along(node, [range(len(node.shape()))[numbers([node.elements(1).item()])[0]]])


RULES = {
    "Attention": _attention,
    "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool": _pool,
    "BatchNormalization": _batch_norm,
    "Conv ConvInteger QLinearConv": _conv,
    "ConvTranspose": _conv_transpose,
    "CumSum": _cumulative,
    "DFT STFT": _spectrum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "GroupNormalization InstanceNormalization LRN": lambda node: per_item(node, node.shape()),
    "GRU LSTM RNN": _recurrent,
    "Hardmax LogSoftmax Softmax": _softmax,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "LpNormalization": lambda node: along(node, [node.axis(-1)]),
    "MatMul MatMulInteger QLinearMatMul": _matmul,
    "Resize Upsample": _resize,
    "RotaryEmbedding": _rotary_embedding,
    "Trilu": lambda node: along(node, range(len(node.shape()))[-2:]),
}
