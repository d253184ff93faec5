"""Turns a bundle back into standard ONNX, in which the weights are still compressed."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from lowbit.bundle.files import derived_file
from lowbit.bundle.reader import Bundle
from lowbit.bundle.variables import as_feed
from lowbit.compiler import normal_form
from lowbit.compiler.export.one_file import inline_weights
from lowbit.compiler.export.operators import replace_operators
from lowbit.compiler.serialize import join_weights, split_weights, tensor_over
from lowbit.errors import BundleError, ModelError
from lowbit.kernels.library import DOMAIN
from lowbit.runtime.graph import check_external_data, tensor_bytes
from lowbit.runtime.session import read_graph

_LARGEST_FILE_BYTES = 2_000_000_000  # Protobuf stops at 2^31.


def export_bundle(bundle: Bundle, output: Path) -> list[Path]:
    """Returns the files written: the model, and beside a very large one its weights."""
    with derived_file(output, bundle.path) as file:
        proto, files = _standard_model(bundle)
        if proto.ByteSize() + sum(data.size for data in files.values()) <= _LARGEST_FILE_BYTES:
            file.writelines(inline_weights(proto, files))
            return [output]
        data_path = output.with_name(f"{output.name}.data")
        with derived_file(data_path, bundle.path) as data_file:
            data_file.writelines(join_weights(proto, files, data_path.name))
            file.write(proto.SerializeToString(deterministic=True))
        return [output, data_path]


def _standard_model(bundle: Bundle) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    try:
        model = _with_constant_weights(bundle)
        replace_operators(model)
        normal_form.tidy(model)
        model.opset_imports.pop(DOMAIN, None)
        return split_weights(model)
    except BundleError:
        raise
    except ModelError as error:
        raise BundleError(f"{bundle.path.name} cannot be exported. {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = textwrap.shorten(str(error), 200)
        raise BundleError(f"{bundle.path.name} has a damaged graph ({cause}); compile it again.") from error


def _with_constant_weights(bundle: Bundle) -> ir.Model:
    """The bundle's graph over its mapped bytes, with each variable fixed at its compiled value."""
    proto, files = read_graph(bundle)
    check_external_data(proto, files)
    model = ir.from_proto(proto)
    graph = model.graph
    for tensor in proto.graph.initializer:
        value = graph.initializers[tensor.name]
        if value.const_value is not None and tensor.data_location == onnx.TensorProto.EXTERNAL:
            value.const_value = tensor_over(tensor_bytes(tensor, files), value.const_value)
    for values, specs in ((graph.inputs, bundle.manifest.inputs), (graph.outputs, bundle.manifest.outputs)):
        stated = {each.name: each.shape for each in specs}
        for value in values:  # The source's names for free sizes, which the compiler may have dropped.
            if (shape := stated.get(value.name or "")) is not None and value.shape is None:
                value.shape = ir.Shape(shape)
            elif shape and value.shape and len(value.shape) == len(shape):
                pairs = zip(value.shape, shape, strict=True)
                value.shape = ir.Shape([name if isinstance(name, str) else size for size, name in pairs])
    inputs = {value.name: value for value in graph.inputs}
    for spec in bundle.manifest.variables:
        value = inputs[spec.name]
        graph.inputs.remove(value)
        value.const_value = ir.Tensor(as_feed(spec, bundle.member(spec.member)), name=spec.name)
        graph.register_initializer(value)
    return model
