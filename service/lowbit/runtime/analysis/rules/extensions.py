"""Operators outside the standard domain: ONNX Runtime's fused ones, and those of scikit-learn's models."""

from collections.abc import Callable

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import AxisMap, Fact, Node, NotKnownError, aligned, keeping
from lowbit.runtime.analysis.rules.elementwise import broadcasting, unary
from lowbit.runtime.analysis.rules.layers import per_item


def _skip_layer_norm(node: Node) -> list[Fact]:
    """The results are the normalised sum, two statistics, and the sum."""
    rank = len(node.shape())
    maps = {i: [*aligned(len(node.shape(i)), rank)[:-1], None] for i in (0, 1)}
    statistics = (*node.shape()[:-1], 1)
    return [node.result(shape, maps) for shape in (node.shape(), statistics, statistics, node.shape())]


def _attention(node: Node) -> Fact:
    mask = 3
    if any(index > mask for index in node.given) or (node.has(mask) and len(node.shape(mask)) < 2):
        raise NotKnownError
    width = (node.attribute("qkv_hidden_sizes") or [sizes.divide(node.shape(1)[1], 3)])[-1]
    maps: dict[int, AxisMap] = {i: [0, *[None] * (len(node.shape(i)) - 1)] for i in (0, mask) if node.has(i)}
    return node.result((*node.shape()[:2], width), maps)


def _matmul_in_bits(node: Node) -> Fact:
    x = node.shape()
    return node.result((*x[:-1], node.attribute("N")), {0: keeping(len(x), [len(x) - 1])})


def _table_rows(node: Node) -> sizes.Size:
    """These operators read a vector as one row of features."""
    rows, _ = node.shape()
    return rows


def _predicted(node: Node) -> Fact:
    return per_item(node, (_table_rows(node), sizes.fresh(sizes.varies(node.shape()[1]))))


def _rescaled(node: Node) -> Fact:
    return per_item(node, (_table_rows(node), node.shape()[1]))


def _classifier(node: Node) -> list[Fact]:
    return [per_item(node, (_table_rows(node),)), _predicted(node)]


def _features(node: Node) -> Fact:
    """ArrayFeatureExtractor picks along the last axis. Of a vector it makes a table with one row."""
    x, picks = node.shape(0), node.shape(1)
    if len(x) == len(picks) == 1:
        return node.result((1, *picks), {0: [None], 1: [1]})
    return node.result((*(x[:-1] or (1,)), sizes.product(picks)), {0: keeping(len(x), [len(x) - 1])})


def _one_hot(node: Node) -> Fact:
    return node.result((*node.shape(), sizes.fresh()), {0: keeping(len(node.shape()))})


MICROSOFT_RULES: dict[str, Callable[[Node], Fact | list[Fact]]] = {
    "Attention": _attention,
    "BiasGelu FastGelu Gelu QuickGelu": broadcasting,
    "MatMulNBits": _matmul_in_bits,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
CLASSICAL_RULES: dict[str, Callable[[Node], Fact | list[Fact]]] = {
    "ArrayFeatureExtractor": _features,
    "Binarizer CategoryMapper LabelEncoder": unary,
    "Imputer Normalizer Scaler": _rescaled,
    "LinearClassifier SVMClassifier TreeEnsembleClassifier": _classifier,
    "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor": _predicted,
    "OneHotEncoder": _one_hot,
}
