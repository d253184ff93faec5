"""The rule for each operator: a function from a node and its operands' facts to its results' facts."""

from collections.abc import Callable, Mapping

from lowbit.kernels.library import DOMAIN
from lowbit.runtime.analysis.facts import Fact, Node
from lowbit.runtime.analysis.rules import elementwise, extensions, indexing, layers, layout, native, shapes

Rule = Callable[[Node], Fact | list[Fact]]
Rules = Mapping[tuple[str, str], Rule]

_TABLES: tuple[tuple[str, Mapping[str, Rule]], ...] = (
    *(("", module.RULES) for module in (elementwise, indexing, layers, layout, shapes)),
    (DOMAIN, native.RULES),
    ("com.microsoft", extensions.MICROSOFT_RULES),
    ("ai.onnx.ml", extensions.CLASSICAL_RULES),
)
RULES: Rules = {
    (domain, name): rule
    for domain, table in _TABLES
    for names, rule in table.items()
    for name in names.split()
}
"""By domain and operator. The tables' own keys list several operators, with spaces between."""
