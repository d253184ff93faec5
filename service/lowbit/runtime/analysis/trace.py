"""Walks a graph in order, and applies each operator's rule."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace

import onnx

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import Fact, Node, Place, of_tensor
from lowbit.runtime.analysis.rules import RULES, Rules

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_STANDARD_DOMAINS = ("", "ai.onnx")

Facts = MutableMapping[str, Fact]
Hints = Mapping[str, Sequence[int | None]]


def trace(
    model: onnx.ModelProto, followed: Mapping[str, int], hints: Hints | None = None, rules: Rules = RULES
) -> Facts:
    """A fact for each value, by name. That of a subgraph's value holds whenever the subgraph runs.

    ``followed`` gives the axis to follow in some inputs, which must all be equally long along it. Other free
    sizes are taken to be unrelated, whatever their names. ``hints`` are trusted shapes, for where no rule
    finds a size. A caller that will run an operator in another way gives it another rule in ``rules``.
    """
    facts: Facts = {}
    opset = max((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0)
    for value in model.graph.input:
        facts[value.name] = _input(value.type.tensor_type, followed.get(value.name))
    walk = _Walk(opset, hints or {}, rules)
    walk.graph(model.graph, facts)
    return {**walk.inner, **facts}


def _input(kind: onnx.TypeProto.Tensor, axis: int | None) -> Fact:
    stated = [size.dim_value if size.HasField("dim_value") else -1 for size in kind.shape.dim]
    shape = [size if size >= 0 else sizes.fresh() for size in stated]
    if axis is None:
        return Fact(tuple(shape) if kind.HasField("shape") else None)
    shape[axis] = sizes.LENGTH
    return Fact(tuple(shape), Place(axis))


class _Walk:
    def __init__(self, opset: int, hints: Hints, rules: Rules) -> None:
        self._opset, self._hints, self._rules = opset, hints, rules
        self.inner: Facts = {}

    def graph(self, graph: onnx.GraphProto, facts: Facts) -> list[Fact]:
        inputs = {value.name for value in graph.input}
        facts.update({each.name: of_tensor(each) for each in graph.initializer if each.name not in inputs})
        for proto in graph.node:
            node = Node(proto, [_find(facts, name) if name else None for name in proto.input], self._opset)
            for name, fact in zip(proto.output, self._outputs(node, facts), strict=False):
                facts[name] = self._hinted(name, fact)
        return [_find(facts, value.name) for value in graph.output]

    def _subgraph(self, graph: onnx.GraphProto, outer: Facts) -> list[Fact]:
        own = {v.name: self._hinted(v.name, Fact(mixed=f"{v.name!r} changes in a loop")) for v in graph.input}
        outputs = self.graph(graph, ChainMap(own, outer))
        self.inner.update(own)
        return outputs

    def _hinted(self, name: str, fact: Fact) -> Fact:
        hint = self._hints.get(name)
        if hint is None or (fact.shape is not None and len(fact.shape) != len(hint)):
            return fact
        found = [sizes.fresh(not fact.is_shared) for _ in hint] if fact.shape is None else fact.shape
        pairs = zip(found, hint, strict=True)
        shape = tuple(own if size is None or isinstance(own, int) else size for own, size in pairs)
        return fact if shape == fact.shape else replace(fact, shape=shape)

    def _outputs(self, node: Node, facts: Facts) -> list[Fact]:
        domain = "" if node.proto.domain in _STANDARD_DOMAINS else node.proto.domain
        rule, found = self._rules.get((domain, node.op_type)), list[Fact]()
        try:
            if (domain, node.op_type) == ("", "If"):
                found = self._branches(node, facts)
            elif rule:
                found = result if isinstance(result := rule(node), list) else [result]
            else:
                for body in _subgraphs(node.proto):
                    self._subgraph(body, facts)
            found = [_checked(node, fact) for fact in found]
        except (ArithmeticError, LookupError, TypeError, ValueError):  # The node may be invalid, too.
            found = []
        if missing := len(node.proto.output[len(found) :]):
            mixed = _reason_for_unknown(node, facts, has_rule=bool(rule))
            found += [Fact(mixed=mixed) for _ in range(missing)]
        return found

    def _branches(self, node: Node, facts: Facts) -> list[Fact]:
        def outputs(name: str) -> list[Fact]:
            return self._subgraph(node.attribute(name), facts)

        if isinstance(condition := node.elements(0).item(), int):
            return outputs("then_branch" if condition else "else_branch")
        pairs = zip(outputs("then_branch"), outputs("else_branch"), strict=True)
        return [_either(node, *pair) for pair in pairs]


def _find(facts: Facts, name: str) -> Fact:
    return facts.get(name) or Fact(mixed=f"the value {name!r} is read before it is computed")


def _either(node: Node, a: Fact, b: Fact) -> Fact:
    mixed = a.mixed or b.mixed or (None if a.place == b.place else node.reason("has unlike branches"))
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(mixed=mixed or (node.reason("has unlike branches") if a.place else None))
    shape = tuple(
        x if x == y else sizes.fresh(not node[0].is_shared or sizes.varies(x) or sizes.varies(y))
        for x, y in zip(a.shape, b.shape, strict=True)
    )
    return Fact(shape, None if mixed else a.place, mixed)


def _checked(node: Node, fact: Fact) -> Fact:
    """Marks a rule's result as mixed if a size, or an operand that the rule left out, makes it so."""
    if fact.values is not None:  # Each element says for itself what it depends on.
        is_mixed = any(map(sizes.varies, fact.values.flat))
        earlier = next((node[i].mixed for i in node.given if i not in node.excused and node[i].mixed), None)
        return replace(fact, mixed=(earlier or node.reason("reads the number of rows")) if is_mixed else None)
    for index in node.given:
        if index in node.excused:
            continue
        if node[index].mixed:
            return Fact(fact.shape, mixed=node[index].mixed)
        if node[index].place and index not in node.mapped:
            return Fact(fact.shape, mixed=node.reason("applies one row's values to the others"))
    if (fact.mixed and not fact.place) or _has_regular_shape(fact):
        return fact
    return Fact(fact.shape, mixed=node.reason("has a shape that does not keep the rows apart"))


def _has_regular_shape(fact: Fact) -> bool:
    """Whether the number of rows is a factor of the size at ``place``, and affects no size otherwise."""
    rest: list[sizes.Size | None] = list(fact.shape or ())
    if place := fact.place:
        whole = (fact.shape or ())[place.axis]
        rest[place.axis] = sizes.divide_exactly(whole, sizes.multiply(place.outer, sizes.LENGTH))
    return not any(size is None or sizes.varies(size) for size in rest)


def _reason_for_unknown(node: Node, facts: Facts, has_rule: bool) -> str | None:
    """Why a result that no rule describes is mixed. It is shared if it is a function of shared values."""
    graphs = [graph for each in _subgraphs(node.proto) for graph in all_graphs(each)]
    inner = [node.proto, *(each for graph in graphs for each in graph.node)]
    if any(map(_is_random, inner)):
        return node.reason("draws random numbers")
    names = [name for each in inner for name in each.input]
    names += [value.name for graph in graphs for value in graph.output]
    read = [
        *(node[index] for index in node.given),
        *(facts[name] for name in names if name and name in facts),
    ]
    is_known = all(each.domain in _STANDARD_DOMAINS or (each.domain, each.op_type) in RULES for each in inner)
    if is_known and all(fact.is_shared for fact in read):
        return None
    problem = "is used in a way that lowbit cannot follow" if has_rule else "is not known to keep rows apart"
    return next((fact.mixed for fact in read if fact.mixed), node.reason(problem))


def _is_random(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    return node.domain in _STANDARD_DOMAINS and (node.op_type in RANDOM_OPERATORS or may_train)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in _subgraphs(node):
            yield from all_graphs(inner)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from (attribute.g,) if attribute.HasField("g") else attribute.graphs
