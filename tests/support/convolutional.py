"""The parts of a convolutional model."""

import numpy as np

from support.models import normal, parse

CONSTANTS = {"low": np.float32(-0.5), "high": np.float32(2)}
ACTIVATIONS = [
    "y = Sigmoid(c)",
    "y = HardSwish(c)",
    "y = HardSigmoid(c)",
    "y = Clip(c, low, high)",
    "s = Sigmoid(c)  y = Mul(s, c)",
    "s = HardSigmoid<alpha = 0.3, beta = 0.4>(c)  y = Mul(c, s)",
]
"""Each that a product can fuse, from c to y."""


def mobile_net():
    """A first layer, an inverted residual with squeeze-and-excite, a grouped layer and a classifier."""
    shapes = {
        "first": (32, 3, 3, 3),
        "expand": (64, 32, 1, 1),
        "depthwise": (64, 1, 5, 5),
        "squeeze": (3, 64, 1, 1),
        "excite": (64, 3, 1, 1),
        "project": (32, 64, 1, 1),
        "grouped": (72, 16, 3, 3),
        "classes": (10, 72),
    }
    return parse(
        """g (float[n, 3, 21, 18] x) => (float[n, 10] y) {
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, first)  b = HardSwish(a)
            c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(b)
            d = Conv(c, expand, bias)  e = Sigmoid(d)  f = Mul(d, e)
            g = Conv<group = 64, pads = [2, 2, 2, 2]>(f, depthwise, bias)  h = Clip(g, low, high)
            i = GlobalAveragePool(h)  j = Conv(i, squeeze)  k = Relu(j)
            l = Conv(k, excite)  m = HardSigmoid(l)  o = Mul(h, m)
            p = Conv(o, project)  q = Add(p, c)
            r = Conv<group = 2>(q, grouped)  s = ReduceMean<keepdims = 0>(r, axes)
            y = Gemm<transB = 1>(s, classes)
        }""",
        bias=normal(64),
        axes=np.array([2, 3]),
        **CONSTANTS,
        **{name: normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5) for name, shape in shapes.items()},
    )
