"""Rewrites an encoder's graph so that it spends no work on the padding between sequences.

    before: Embed -> MatMul -> Attention -> MatMul -> Pool
    after:  Embed -> Pack -> MatMul -> Attention -> MatMul -> Unpack -> Pool

The inputs and outputs stay padded, so positions and masks are made as the model's author wrote. Between Pack
and Unpack are attention and the operators around it that treat each token by itself. The new input, LENGTHS,
gives each row's real length. When it is empty, the graph computes exactly what it did before.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import onnx

from lowbit.kernels.library import DOMAIN
from lowbit.runtime.analysis.sizes import Shape
from lowbit.runtime.analysis.trace import all_graphs, trace
from lowbit.runtime.batching import LENGTHS

NOT_PACKED = np.zeros(0, np.int64)
"""The value of LENGTHS for ordinary inputs."""

_ELEMENTWISE = {
    *("Add", "Clip", "Div", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Neg"),
    *("Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"),
}
_OUR_TOKEN_INPUTS = {
    "Attention": (0, 1, 2),
    "LayerNorm": (0, 3),
    "MatMul": (0, 3),
    "RoundFp8": (0,),
    "RoundRows": (0,),
}
_PACKED = f"/{DOMAIN}.packed"
_ROUNDED = _ATTENTION_LENGTHS = 4
_TRACED_SHAPE = (13, 7)
"""Shapes are worked out for inputs of this batch and length, which no constant is likely to equal."""


def pack_graph(model: onnx.ModelProto, inputs: Collection[str]) -> bool:
    """Rewrites the model in place. False if it has no fused attention, and so is left as it was."""
    graph = model.graph
    if not any(_is_ours(node, "Attention") for node in graph.node):
        return False
    nodes = _Rewrite(model, inputs).nodes()
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.input.append(onnx.helper.make_tensor_value_info(LENGTHS, onnx.TensorProto.INT64, [None]))
    return True


def values_after_attention(graph: onnx.GraphProto) -> list[str]:
    """What a rewritten graph computes from its last token states. Here padding could reach an answer."""
    attended: set[str] = set()
    for node in reversed(graph.node):
        if _is_ours(node, "Attention") or attended.intersection(node.output):
            attended.update(filter(None, node.input))
    found: set[str] = set()
    for node in graph.node:
        if _is_ours(node, "Unpack") or found.intersection(node.input):
            found.update(
                name for name in node.output if name and name not in attended and _PACKED not in name
            )
    return sorted(found)


class _Rewrite:
    def __init__(self, model: onnx.ModelProto, inputs: Collection[str]) -> None:
        graph, fixed = model.graph, copy.deepcopy(model)
        for value in fixed.graph.input:
            if value.name in inputs:
                for size, traced in zip(value.type.tensor_type.shape.dim, _TRACED_SHAPE, strict=False):
                    size.dim_value = traced
        self._nodes = list(graph.node)
        self._facts = trace(fixed, {})
        self._token_inputs = [self._find_token_inputs(node) for node in self._nodes]
        self._readers: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, node in enumerate(self._nodes):
            for position, name in enumerate(node.input):
                self._readers[name].append((index, position))
        self._read_elsewhere = {value.name for each in all_graphs(graph) for value in each.output}
        for inner in list(all_graphs(graph))[1:]:
            self._read_elsewhere.update(name for node in inner.node for name in node.input)
        self._packed: set[int] = set()
        self._grow_forwards()
        self._grow_backwards()

    def nodes(self) -> list[onnx.NodeProto]:
        result = []
        available: set[str] = set()  # in packed form
        for index, original in enumerate(self._nodes):
            node = onnx.NodeProto()
            node.CopyFrom(original)
            is_packed, output = index in self._packed, next(iter(node.output), "")
            if _is_ours(node, "MatMul") and len(node.input) > _ROUNDED and node.input[_ROUNDED]:
                name = node.input.pop()
                if is_packed == (name in available):  # Otherwise it rounds its own input.
                    node.input.append(_packed_name(name) if is_packed else name)
            if not is_packed:
                result.append(node)
                continue
            for position in self._token_inputs[index]:
                name = node.input[position]
                if name not in available:
                    result.append(_convert("Pack", name, _packed_name(name)))
                    available.add(name)
                node.input[position] = _packed_name(name)
            if node.op_type == "Reshape" and self._first_sizes(node) == _TRACED_SHAPE:
                target = node.input[1]
                if target not in available:
                    result += _packed_target(target)
                    available.add(target)
                node.input[1] = _packed_name(target)
            if _is_ours(node, "Attention"):
                node.input.extend([*[""] * (_ATTENTION_LENGTHS - len(node.input)), LENGTHS])
            node.output[0] = _packed_name(output)
            available.add(output)
            result.append(node)
            if not (_is_ours(node, "RoundRows") or self._is_only_read_packed(output)):
                result.append(_convert("Unpack", node.output[0], output))
        return result

    def _grow_forwards(self) -> None:
        values = set()
        for index, node in enumerate(self._nodes):
            if _is_ours(node, "Attention") or any(node.input[i] in values for i in self._token_inputs[index]):
                self._packed.add(index)
                values.add(node.output[0])

    def _grow_backwards(self) -> None:
        """Takes in what only packed nodes read. Such a value may broadcast, so it must not be unpacked."""
        for index, node in reversed(list(enumerate(self._nodes))):
            name = next(iter(node.output), "")
            if self._token_inputs[index] and self._readers[name] and self._is_only_read_packed(name):
                self._packed.add(index)

    def _is_only_read_packed(self, name: str) -> bool:
        return name not in self._read_elsewhere and all(
            index in self._packed
            and (
                position in self._token_inputs[index]
                or (_is_ours(self._nodes[index], "MatMul") and position == _ROUNDED)
            )
            for index, position in self._readers[name]
        )

    def _find_token_inputs(self, node: onnx.NodeProto) -> tuple[int, ...]:
        """The inputs that a node would read packed. Empty unless it treats each token by itself.

        All these operators give floats if they take floats, and so do not lead to a value of another type.
        """
        if _is_ours(node, "Attention"):
            return _OUR_TOKEN_INPUTS["Attention"]
        if len(node.output) != 1 or len(self._shape(node.output[0])) < 3:
            return ()
        if node.domain == DOMAIN:
            return self._broadcast(node, _OUR_TOKEN_INPUTS.get(node.op_type, ()))
        if node.domain:
            return ()
        if node.op_type in _ELEMENTWISE:
            return self._broadcast(node, range(len(node.input)))
        if node.op_type == "Pow" and self._rank(node.input[1]) == 0:
            return (0,)
        if node.op_type == "MatMul" and self._rank(node.input[1]) == 2:
            return (0,)
        if node.op_type == "Reshape" and self._first_sizes(node) in ((0, 0), _TRACED_SHAPE):
            return (
                (0,)
                if self._shape(node.input[0])[:2] == self._shape(node.output[0])[:2] == _TRACED_SHAPE
                else ()
            )
        return ()

    def _broadcast(self, node: onnx.NodeProto, positions: Iterable[int]) -> tuple[int, ...]:
        """Operands as long as the result are packed. Shorter ones must not reach its first two axes."""
        rank, found = len(self._shape(node.output[0])), []
        for position in positions:
            if position < len(node.input) and node.input[position]:
                own = self._rank(node.input[position])
                if own == rank:
                    found.append(position)
                elif own is None or own > rank - 2:
                    return ()
        return tuple(found)

    def _first_sizes(self, reshape: onnx.NodeProto) -> Shape:
        """The first two of a Reshape's target. Zeros copy the input's."""
        target = self._facts[reshape.input[1]].values
        return () if target is None else tuple(target[:2])

    def _shape(self, name: str) -> Shape:
        return self._facts[name].shape or ()

    def _rank(self, name: str) -> int | None:
        shape = self._facts[name].shape
        return None if shape is None else len(shape)


def _is_ours(node: onnx.NodeProto, op_type: str) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, op_type)


def _packed_name(name: str) -> str:
    return name + _PACKED


def _convert(op_type: str, source: str, result: str) -> onnx.NodeProto:
    return onnx.helper.make_node(op_type, [source, LENGTHS], [result], domain=DOMAIN)


def _packed_target(target: str) -> list[onnx.NodeProto]:
    """Computes a Reshape's target with (1, tokens) in place of (batch, length), if there are lengths."""
    text = f"""target () => () {{
        zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()  end = Constant<value_ints = [{2**31 - 1}]>()
        tokens = ReduceSum(lengths)  is_packed = Greater(tokens, zero)
        packed = Concat<axis = 0>(one, tokens)  padded = Slice(target, zero, two)
        first = Where(is_packed, packed, padded)  rest = Slice(target, two, end)
        result = Concat<axis = 0>(first, rest)
    }}"""
    nodes = list(onnx.parser.parse_graph(text).node)
    outer = {"lengths": LENGTHS, "target": target, "result": _packed_name(target)}
    for names in (each for node in nodes for each in (node.input, node.output)):
        names[:] = [outer.get(name, f"{_packed_name(target)}/{name}") for name in names]
    return nodes
