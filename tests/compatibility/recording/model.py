"""The synthetic model from which every recorded bundle is compiled, and its inputs.

Each output comes straight from the inputs, through at most one product. In a chain, a last-bit difference
between instruction sets could round the next layer's input the other way, and need a loose tolerance.
"""

import numpy as np
from onnx import numpy_helper, parser

_GRAPH = """
<ir_version: 9, opset_import: ["": 20]>
branches (float[n, 3, 64] x, float[n, 3, 16] residual, float[n, 16, 4, 4] image, int64[n, 2] ids,
          float[n, 3, 2, 16] heads, float[n, 1, 1, 3] mask, string[n] text)
      => (float[n, 3, 16] relu, float[n, 3, 16] gelu, float[n, 3, 18] gelu_tanh, float[n, 3, 16] replaceable,
          float[n, 16, 2, 4] conv, float[n, 16, 4, 4] grouped, float[n, 2, 64] rows,
          float[n, 3, 2, 16] attended, float[n, 3, 16] normalized, string[n] echo,
          float[n, 16, 4, 4] gated, float[n, 16, 2, 2] pooled, float[n, 3, 32] wide,
          float[n, 16, 1] filtered)
{
    a = MatMul(x, relu_weight)
    a_biased = Add(a, bias)
    start = Constant<value = int64[1] {0}>()
    end = Constant<value = int64[1] {16}>()
    axis = Constant<value = int64[1] {2}>()
    first_features = Slice(x, start, end, axis)
    a_summed = Add(a_biased, first_features)
    relu = Relu(a_summed)
    b = MatMul(x, gelu_weight)
    gelu = Gelu(b)
    c = MatMul(x, tanh_weight)
    gelu_tanh = Gelu<approximate = "tanh">(c)
    d = MatMul(x, matrix)
    replaceable = Add(d, offset)
    left = MatMul(x, left_weight)
    right = MatMul(x, right_weight)
    wide = Sub(left, right)
    filtered = Conv(x, filter_weight)

    e = Conv<strides = [2, 1], dilations = [1, 2], pads = [1, 1, 0, 1]>(image, conv_weight, bias)
    shortcut = MaxPool<kernel_shape = [1, 1], strides = [2, 1]>(image)
    e_summed = Add(e, shortcut)
    conv = Relu(e_summed)
    grouped = Conv<group = 2, pads = [0, 0, 1, 1]>(image, grouped_weight)
    f = Conv<group = 16, auto_pad = "SAME_UPPER">(image, depthwise_weight)
    swished = HardSwish(f)
    g = Conv(image, gate_weight)
    gate = Sigmoid(g)
    gated = Mul(swished, gate)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(gate)
    rows = Gather(table, ids)

    queries = Transpose<perm = [0, 2, 1, 3]>(heads)
    negated = Neg(heads)
    keys = Transpose<perm = [0, 2, 3, 1]>(negated)
    magnitudes = Abs(heads)
    values = Transpose<perm = [0, 2, 1, 3]>(magnitudes)
    scores = MatMul(queries, keys)
    scale = Constant<value = float {0.25}>()
    scaled = Mul(scores, scale)
    masked = Add(scaled, mask)
    shares = Softmax<axis = -1>(masked)
    mixed = MatMul(shares, values)
    attended = Transpose<perm = [0, 2, 1, 3]>(mixed)

    squares = Mul(residual, residual)
    both = Add(residual, squares)
    normalized = LayerNormalization<epsilon = 0.01>(both, gain, bias)
    echo = Identity(text)
}
"""
WEIGHT_SHAPES = {
    "relu_weight": (64, 16),
    "gelu_weight": (64, 16),
    "tanh_weight": (64, 18),  # a second, padded panel
    "matrix": (64, 16),
    "left_weight": (64, 32),  # wide enough for integer arithmetic
    "right_weight": (64, 32),
    "filter_weight": (16, 3, 64),  # a 1-D convolution's weight is decoded
    "conv_weight": (16, 16, 2, 2),
    "grouped_weight": (16, 8, 2, 2),
    "depthwise_weight": (16, 1, 3, 3),
    "gate_weight": (16, 16, 1, 1),
    "table": (16, 64),
    "bias": (16,),
    "offset": (16,),
    "gain": (16,),
}


def source_model():
    random, model = np.random.default_rng(0), parser.parse_model(_GRAPH)
    for name, shape in WEIGHT_SHAPES.items():
        model.graph.initializer.append(
            numpy_helper.from_array(np.float32(random.normal(0, 0.2, shape)), name)
        )
    return model


def inputs(rows=1, seed=1):
    random = np.random.default_rng(seed)
    shapes = {"x": (3, 64), "residual": (3, 16), "image": (16, 4, 4), "heads": (3, 2, 16), "mask": (1, 1, 3)}
    return {name: random.standard_normal((rows, *shape), np.float32) for name, shape in shapes.items()} | {
        "ids": random.integers(-16, 16, (rows, 2)),
        "text": np.array(["naïve 文"] * rows, object),
    }
