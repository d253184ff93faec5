"""Reads the shape arithmetic that exporters put before a Reshape."""

import onnx_ir as ir

from lowbit.compiler.graph import attribute, constant, is_op, operand, optional_operand, rank, transposed_from

Size = int | tuple[ir.Value, int]
"""A number, or the length of an axis of a tensor. Equal sizes are certainly the same at run time."""


def sizes_of(tensor: ir.Value) -> list[Size] | None:
    if earlier := transposed_from(tensor):
        source = sizes_of(earlier[0])
        return source and [source[axis] for axis in earlier[1]]
    if tensor.shape is None:
        return None
    return [size if isinstance(size, int) else (tensor, axis) for axis, size in enumerate(tensor.shape)]


def evaluate(value: ir.Value) -> list[Size] | None:
    """The elements of an integer scalar or vector, if it is built from constants and shapes alone."""
    if (array := constant(value)) is not None:
        return array.reshape(-1).tolist() if array.dtype.kind == "i" and array.ndim < 2 else None
    node = value.producer()
    if node is None or (rank(value) or 0) > 1:
        return None
    if is_op(node, "Shape"):
        sizes = sizes_of(operand(node, 0))
        return sizes and sizes[attribute(node, "start", 0) : attribute(node, "end")]
    if not is_op(node, "Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"):
        return None
    parts = [evaluate(each) for each in node.inputs if each]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    if node.op_type == "Concat":
        return [size for part in known for size in part]
    whole, numbers = known[0], [size for part in known[1:3] for size in part]
    if node.op_type == "Gather":
        found = [whole[i] for i in numbers if isinstance(i, int) and -len(whole) <= i < len(whole)]
        return found if len(found) == len(numbers) else None
    if node.op_type == "Slice":
        unit_step = optional_operand(node, 4) is None or known[-1] == [1]
        bounds = [each for each in numbers if isinstance(each, int)]
        return whole[bounds[0] : bounds[1]] if unit_step and len(bounds) == len(numbers) == 2 else None
    return whole
