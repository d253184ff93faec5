"""Small ONNX models from text, and stock ONNX Runtime as the judge of what they compute."""

import importlib
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import lowbit
from lowbit.bundle.reader import open_bundle

onnxruntime = importlib.import_module("onnxruntime")  # After lowbit, which turns its telemetry off.

TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "fp8": 0.05, "int8": 0.025, "int4": 0.15}
"""Relative L2 errors, about twice what rounding one layer of normal weights leaves."""
FORMATS = {"fp32": "fp32", "fp16": "fp16", "fp8": "e4m3fnuz", "int8": "int8", "int4": "int4"}
COMPRESSED = ("fp16", "fp8", "int8", "int4")


def normal(*shape, seed=0):
    rng = np.random.default_rng([zlib.crc32(repr(shape).encode()), seed])
    return rng.standard_normal(shape, np.float32)


def parse(text, opset=18, imports="", **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset} {imports}]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def linear(w=None):
    w = normal(64, 32) if w is None else w
    return parse(f"g (float[n, {len(w)}] x) => (float[n, {w.shape[1]}] y) {{ [only] y = MatMul(x, W) }}", W=w)


def two_layers():
    return parse(
        """g (float[n, 64] x) => (float[n, 32] y) {
            [first] h = MatMul(x, W1)  biased = Add(h, b)  r = Relu(biased)  [second] y = MatMul(r, W2)
        }""",
        W1=normal(64, 128),
        b=normal(128),
        W2=normal(128, 32),
    )


def branches():
    """Each branch has a weight of its own, under one name."""
    model = parse("""g (float[n, 64] x, bool c) => (float[n, 32] y) {
        y = If<then_branch = a () => (float[n, 32] p) { p = MatMul(x, W) },
               else_branch = b () => (float[n, 32] q) { q = MatMul(x, W) }>(c)
    }""")
    for seed, branch in enumerate(model.graph.node[0].attribute):
        branch.g.initializer.append(numpy_helper.from_array(normal(64, 32, seed=seed), "W"))
    return model


def rename(model, names):
    for each in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        each.name = names.get(each.name, each.name)
    for node in model.graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
    return model


def stock(model, feeds, optimise=False):
    """``model`` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))


def error(actual, expected):
    assert actual.shape == expected.shape
    difference = np.linalg.norm(actual.astype(np.float64) - expected)
    return difference and difference / np.linalg.norm(expected.astype(np.float64))


def assert_same(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype
        if value.dtype.kind == "f":
            assert error(actual[name], value) <= tolerance, name
        else:
            np.testing.assert_array_equal(actual[name], value)


@dataclass
class Compiled:
    source: object
    path: Path
    report: object

    def run(self, **feeds):
        return lowbit.Runner(self.path).run(feeds)

    def check(self, tolerance=None, **feeds):
        """The bundle answers as stock ONNX Runtime does on the source."""
        tolerance = TOLERANCES[self.report.precision] if tolerance is None else tolerance
        assert_same(self.run(**feeds), stock(self.source, feeds), tolerance)
        return self

    @property
    def manifest(self):
        return open_bundle(self.path).manifest

    @property
    def graph(self):
        return onnx.ModelProto.FromString(bytes(open_bundle(self.path).member("graph.onnx"))).graph

    @property
    def operators(self):
        return [f"{node.domain}.{node.op_type}".lstrip(".") for node in self.graph.node]

    @property
    def layers(self):
        return {layer.name: layer for layer in self.report.layers}

    @property
    def formats(self):
        return [layer.format for layer in self.report.layers]

    @property
    def notes(self):
        return " ".join(self.report.notes)


def build(folder, source, precision=None, **options):
    path = folder / f"{len(list(folder.iterdir()))}.lowbit"
    return Compiled(source, path, lowbit.compile(source, path, precision=precision, **options))
