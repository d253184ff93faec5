"""Records a bundle at each precision, with its answers, its description and the answers of its export."""

import json
import re
import zipfile

import onnx

import lowbit
from compatibility.surface import output_of, stock_answers

_VARIABLES = "--variable matrix --variable offset=replicated"
_ONE_IMAGE = "--input-shape image=1,16,4,4"  # so that a Conv is certain of its residual's shape
_OPTIONS = {
    "fp32": "--precision fp32",
    "fp16": f"--precision fp16 {_VARIABLES}",
    "fp16-exact": "--precision fp16 --exact",
    "e4m3fnuz": f"--precision fp8 {_VARIABLES}",
    "e5m2fnuz": "--precision fp8 --fp8-format e5m2fnuz --variable matrix=remote",
    "e4m3fn": f"--precision fp8 --fp8-format e4m3fn --variable matrix=remote_sharded {_ONE_IMAGE}",
    "e5m2": "--precision fp8 --fp8-format e5m2",
    "int8": f"--precision int8 {_VARIABLES}",
    "int4": f"--precision int4 --group-size 16 {_VARIABLES}",
    "int4-exact": f"--precision int4 --exact {_ONE_IMAGE}",
    "fp8-activations": "--precision fp8 --activations fp8 --calibration calibration.npz",
}


def record_bundles(folder, docs, feeds):
    (folder / "bundles").mkdir()
    record, operators, with_residual = {}, set(), set()
    for name, options in _OPTIONS.items():
        path = folder / "bundles" / f"{name}.lowbit"
        output_of("compile", "model.onnx", "-o", path, *options.split())
        output_of("export", path, "-o", "exported.onnx")
        record[name] = {
            "answers": lowbit.Runner(path).run(feeds),
            "description": json.loads(output_of("inspect", path, "--json")),
            "exported_answers": stock_answers("exported.onnx", feeds),
        }
        with zipfile.ZipFile(path) as bundle:
            nodes = onnx.load_from_string(bundle.read("graph.onnx")).graph.node
        own = [node for node in nodes if node.domain == "ai.lowbit"]
        operators |= {node.op_type for node in own}
        with_residual |= {node.op_type for node in own if any(node.input[3:4])}
    assert with_residual >= {"MatMul", "Conv", "LayerNorm"}, f"Only {with_residual} took in a residual."
    documented = set(re.findall(r"^\| `([A-Z]\w+)\(", (docs / "bundle.md").read_text(), re.MULTILINE))
    assert operators == documented, f"Extend the model: it does not reach {documented - operators}."
    return record
