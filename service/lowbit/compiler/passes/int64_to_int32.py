"""Narrows index inputs, masks and index tables. It is the one pass that changes an input's type.

    before: Gather(table, ids: int64)    Add(ids, offset)
    after:  Gather(table, ids: int32)    Add(Cast(ids, int64), offset)

Arithmetic, outputs and operands that ONNX requires as int64 stay int64, so nothing can overflow.
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.roles import is_mask, lookups
from lowbit.compiler.graph import Builder, constant, is_op

_INT32 = np.iinfo(np.int32)


def run(model: ir.Model) -> None:
    builder = Builder(model)
    for value in list(model.graph.inputs):
        if _is_private_int64(value) and (is_mask(value.name) or lookups(value)):
            _narrow(value, builder)
    for value in list(model.graph.initializers.values()):
        table = constant(value)
        if table is None or not _is_private_int64(value) or table.size <= 1:
            continue
        only_looked_up = all(is_op(use.node, "Gather", "GatherElements") for use in value.uses())
        if only_looked_up and table.min() >= _INT32.min and table.max() <= _INT32.max:
            value.const_value = ir.Tensor(table.astype(np.int32), name=value.name)
            _narrow(value, builder)


def _is_private_int64(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.INT64 and not value.is_graph_output()


def _narrow(value: ir.Value, builder: Builder) -> None:
    value.type = ir.TensorType(ir.DataType.INT32)
    for node, index in list(value.uses()):
        looks_up = is_op(node, "Gather", "GatherElements")
        if looks_up and index == 0:
            narrow = builder.before(node).add(
                node.op_type, *node.inputs, **{name: each.value for name, each in node.attributes.items()}
            )
            builder.replace(node.outputs[0], builder.cast(narrow, ir.DataType.INT32, ir.DataType.INT64))
        elif not (looks_up or is_op(node, "Cast", "Shape", "Size")):
            node.replace_input_with(
                index, builder.before(node).cast(value, ir.DataType.INT32, ir.DataType.INT64)
            )
