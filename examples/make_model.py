"""Writes a small network with random weights to model.onnx, and sample inputs for it to samples.npz."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    demo (float[batch, 4] x) => (float[batch, 10] y) {
        first = MatMul(x, W1)
        hidden = Relu(first)
        second = MatMul(hidden, W2)
        features = Relu(second)
        y = MatMul(features, W3)
    }""")
for name, shape in {"W1": (4, 512), "W2": (512, 512), "W3": (512, 10)}.items():
    weight = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
onnx.save(model, "model.onnx")
np.savez("samples.npz", x=rng.standard_normal((500, 4), np.float32))
