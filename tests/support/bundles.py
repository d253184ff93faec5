"""Small fp32 bundles with answers that are known by heart, written without the compiler."""

import msgspec
import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

from lowbit.bundle.manifest import (
    GRAPH_MEMBER,
    REPORT_MEMBER,
    WEIGHTS_MEMBER,
    Manifest,
    TensorSpec,
    VariableSpec,
)
from lowbit.bundle.writer import write_bundle
from lowbit.report.data import Report

ECHO_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 string".split()  # noqa: SIM905
FOREVER = 2**62
TABLE = np.arange(10, dtype=np.float32) * 1.5
REPORT = Report(
    precision="fp32",
    source_bytes=0,
    measured_on="nothing",
    samples=0,
    outputs=(),
    layers=(),
    passes=(),
    notes=(),
)


def _parse(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def _spec(value):
    kind = value.type.tensor_type
    dtype = (
        "string"
        if kind.elem_type == TensorProto.STRING
        else helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    )
    shape = tuple(size.dim_param or size.dim_value for size in kind.shape.dim)
    return TensorSpec(value.name, dtype, shape if kind.HasField("shape") else None)


def _write(path, model, batchable=False, variables=None, graph=None):
    variables = variables or {}
    manifest = Manifest(
        producer="tests",
        precision="fp32",
        inputs=tuple(_spec(value) for value in model.graph.input if value.name not in variables),
        outputs=tuple(map(_spec, model.graph.output)),
        batchable=batchable,
        variables=tuple(
            VariableSpec(name, value.dtype.name, value.shape, "sharded", name)
            for name, value in variables.items()
        ),
    )
    members = {
        GRAPH_MEMBER: [graph or model.SerializeToString()],
        REPORT_MEMBER: [msgspec.json.encode(REPORT)],
        WEIGHTS_MEMBER: [bytes(64)],
        **{name: [value.tobytes()] for name, value in variables.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bundle(path, manifest, members)
    return path


def scale(path, factor=2.0, graph=None):
    """y = factor * x, and total = the sum of each row of x."""
    model = _parse(f"""scale (float[n, 3] x) => (float[n, 3] y, float[n] total) {{
        factor = Constant<value_float = {float(factor)}>()
        axes = Constant<value_ints = [1]>()
        y = Mul(x, factor)
        total = ReduceSum<keepdims = 0>(x, axes)
    }}""")
    return _write(path, model, batchable=True, graph=graph)


def echo(path):
    """For each type, an input of any shape, and a copy of it called TYPE_out."""

    def value(name, dtype):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "string" else dtype))
        return helper.make_tensor_value_info(name, kind, None)

    graph = helper.make_graph(
        [helper.make_node("Identity", [dtype], [f"{dtype}_out"]) for dtype in ECHO_TYPES],
        "echo",
        [value(dtype, dtype) for dtype in ECHO_TYPES],
        [value(f"{dtype}_out", dtype) for dtype in ECHO_TYPES],
    )
    return _write(path, helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]))


def extremes(dtype):
    """An input for ``echo``."""
    if dtype == "string":
        return np.array([["", 'a,"b"]'], ["näme ☃", "NaN"]], object)
    if dtype == "bool":
        return np.array([[True, False], [False, True]])
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        return np.array([[info.min, info.max], [info.smallest_subnormal, 1 / 3]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, np.iinfo(dtype).max - 1]], dtype)


def slow_lookup(path, batchable=True):
    """y = TABLE[index], after as many turns of a loop as the largest of ``turns``.

    Nothing reads the loop's result, so the rows of y are independent. ONNX Runtime runs it all the same.
    """
    model = _parse(f"""lookup (int64[n, m] index, int64[n] turns) => (float[n, m] y) {{
        table = Constant<value_floats = {TABLE.tolist()}>()
        yes = Constant<value = bool {{1}}>()
        y = Gather(table, index)
        count = ReduceMax<keepdims = 0>(turns)
        unread = Loop<body = turn (int64 i, bool go, float[n, m] a) => (bool more, float[n, m] b) {{
            more = Identity(go)
            b = Abs(a)
        }}>(count, yes, y)
    }}""")
    return _write(path, model, batchable=batchable)


def lookup_feeds(index, turns=0):
    index = np.atleast_2d(np.asarray(index, np.int64))
    return {"index": index, "turns": np.full(len(index), turns, np.int64)}


def ones(path):
    """y = ones(size), and their largest: a small request that takes any amount of memory."""
    model = _parse("""ones (int64[1] size) => (float[n] y, float total) {
        y = ConstantOfShape<value = float[1] {1}>(size)
        total = ReduceMax<keepdims = 0>(y)
    }""")
    return _write(path, model)


def shift(path, start=1):
    """y = x + offset, a variable."""
    model = _parse("shift (float[n, 3] x, float[3] offset) => (float[n, 3] y) { y = Add(x, offset) }")
    return _write(path, model, batchable=True, variables={"offset": np.full(3, start, np.float32)})


def of(path, model):
    return _write(path, model)


def adding(weights):
    """Not a bundle but an ONNX model: y = x + weights."""
    model = _parse("adding (float[n, 3] x) => (float[m, 3] y) { y = Add(x, W) }")
    model.graph.initializer.append(numpy_helper.from_array(weights, "W"))
    return model


def relative_to_peak(path):
    """y = x - max(x), over all rows. Its manifest says that it is batchable, as an older compiler's could."""
    model = _parse("g (float[n, 3] x) => (float[n, 3] y) { [peak] top = ReduceMax(x)  y = Sub(x, top) }")
    return _write(path, model, batchable=True)
