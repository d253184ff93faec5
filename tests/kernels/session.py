"""Runs one of our operators in ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lowbit.runtime.engine import Engine


def run_node(op_type, *inputs, threads=1, **attributes):
    """Weights (uint8) become initializers, and None leaves an input out."""
    named = {f"in{index}": value for index, value in enumerate(inputs) if value is not None}
    feeds = {name: value for name, value in named.items() if value.dtype != np.uint8}
    names = [f"in{index}" if value is not None else "" for index, value in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["y"], domain="ai.lowbit", **attributes)],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for n, x in feeds.items()
        ],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in named.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.lowbit", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return Engine(model, {}, threads).run(feeds)["y"]
