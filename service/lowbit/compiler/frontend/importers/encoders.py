"""Builds the graph of BERT and its relatives from their weights, with no PyTorch.

The families differ in the names of their weights, in how they number positions and in their classifier.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.importers.config import DistilBertConfig, EncoderConfig
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.compiler.frontend.importers.weights import Weights
from lowbit.compiler.frontend.importers.writer import GraphWriter
from lowbit.compiler.graph import SWAP_HEADS
from lowbit.errors import ModelError


@dataclass(frozen=True)
class Family:
    """The names of a family's weights. The defaults are BERT's."""

    prefix: str = "bert."
    config: type[EncoderConfig] = EncoderConfig
    layer: str = "encoder.layer"
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    feed_forward: tuple[str, str] = ("intermediate.dense", "output.dense")
    output_norm: str = "output.LayerNorm"
    classifier: tuple[str, str, str] = ("pooler.dense", "Tanh", "classifier")
    """A layer on the first token, its activation, and the layer that gives the logits."""
    positions_follow_padding_id: bool = False
    relative_bias: str | None = None


_ROBERTA = Family(
    prefix="roberta.",
    classifier=("classifier.dense", "Tanh", "classifier.out_proj"),
    positions_follow_padding_id=True,
)
FAMILIES = {
    "bert": Family(),
    "distilbert": Family(
        prefix="distilbert.",
        config=DistilBertConfig,
        layer="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        feed_forward=("ffn.lin1", "ffn.lin2"),
        output_norm="output_layer_norm",
        classifier=("pre_classifier", "Relu", "classifier"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet.",
        query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        relative_bias="encoder.relative_attention_bias.weight",
    ),
}
"""By the ``model_type`` in config.json."""

_TANH_GELU = ("Gelu", {"approximate": "tanh"})
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("Gelu", {}),
    "gelu_python": ("Gelu", {}),
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": ("Relu", {}),
}
_MASKED_SCORE = float(np.finfo(np.float32).min)
_MPNET_PADDING_ID = 1  # whatever its configuration says
_BUCKETS, _EXACT_DISTANCES = 32, 8


def build_encoder(repository: Repository, folder: str, family: Family, classifies: bool) -> ir.Model | None:
    """A graph whose output is the logits, or else the last hidden state. None for an unknown variant."""
    config = repository.json(folder + "config.json", family.config)
    if config.position_embedding_type != "absolute":
        raise ModelError(
            f"{repository.name} has {config.position_embedding_type!r} position embeddings, which lowbit does"
            " not build; export it to ONNX, and put that in its folder as model.onnx."
        )
    if config.is_decoder or config.hidden_act not in _ACTIVATIONS:
        return None
    if config.hidden_size % config.num_attention_heads:
        raise ModelError(f"In {repository.name}, the hidden size is not a multiple of the number of heads.")
    return _Encoder(family, config, Weights(repository, folder, family.prefix)).build(classifies)


class _Encoder:
    def __init__(self, family: Family, config: EncoderConfig, weights: Weights) -> None:
        self._family, self._config, self._weights = family, config, weights
        self._width = config.hidden_size
        self._graph = GraphWriter()
        self._ids = self._graph.token_input("input_ids")
        self._mask = self._graph.token_input("attention_mask")
        self._most_positions = 0

    def build(self, classifies: bool) -> ir.Model:
        graph, family = self._graph, self._family
        graph.scope = "embeddings"
        steps = graph.add("Range", 0, graph.add("Gather", graph.add("Shape", self._ids), 1), 1)
        x = self._embed(steps)
        bias = self._attention_bias(steps)
        for index in range(self._config.num_hidden_layers):
            x = self._layer(x, bias, f"{family.layer}.{index}.")
        if not classifies:
            return graph.finish(x, "last_hidden_state", ["batch", "sequence", self._width])
        first, activation, last = family.classifier
        x, width = graph.linear(graph.add("Gather", x, 0, axis=1), self._weights, first, self._width)
        logits, labels = graph.linear(graph.add(activation, x), self._weights, last, width)
        return graph.finish(logits, "logits", ["batch", labels])

    def _embed(self, steps: ir.Value) -> ir.Value:
        graph, weights = self._graph, self._weights
        x = self._look_up("embeddings.word_embeddings.weight", self._ids)
        if (types := "embeddings.token_type_embeddings.weight") in weights:
            table = weights.read(types, None, self._width)
            if len(table) == 1:
                x = graph.add("Add", x, graph.constant(table[0], types))
            else:
                x = graph.add("Add", x, self._look_up(types, graph.token_input("token_type_ids")))
        if self._family.positions_follow_padding_id:
            padding_id = _MPNET_PADDING_ID if self._family.relative_bias else self._config.pad_token_id or 0
            real = graph.cast(graph.add("Not", graph.add("Equal", self._ids, padding_id)), ir.DataType.INT64)
            steps = graph.add("Add", graph.add("Mul", graph.add("CumSum", real, 1), real), padding_id)
        positions = "embeddings.position_embeddings.weight"
        self._most_positions = len(weights.read(positions, None, self._width))
        return self._norm(graph.add("Add", x, self._look_up(positions, steps)), "embeddings.LayerNorm")

    def _attention_bias(self, steps: ir.Value) -> ir.Value:
        """What every layer adds to its scores: the mask, and for MPNet a bias for each head and distance."""
        graph = self._graph
        graph.scope = "attention_bias"
        is_padding = graph.add("Sub", 1.0, graph.cast(graph.add("Unsqueeze", self._mask, [1, 2])))
        bias = graph.add("Mul", is_padding, _MASKED_SCORE)
        if not (name := self._family.relative_bias):
            return bias
        farthest = self._most_positions
        distances = graph.add("Sub", graph.add("Add", steps, farthest), graph.add("Unsqueeze", steps, [1]))
        buckets = _distance_buckets(np.arange(-farthest, farthest + 1))
        table = self._weights.read(name, None, self._config.num_attention_heads)
        chosen = graph.add("Gather", graph.constant(buckets), distances)
        by_head = graph.add("Gather", graph.constant(np.ascontiguousarray(table.T), name), chosen, axis=1)
        return graph.add("Add", bias, by_head)

    def _layer(self, x: ir.Value, bias: ir.Value, prefix: str) -> ir.Value:
        graph, family, heads = self._graph, self._family, self._config.num_attention_heads
        size = self._width // heads
        query, key, value = (
            graph.add("Reshape", self._project(x, prefix + name, self._width), [0, 0, heads, size])
            for name in family.query_key_value
        )
        graph.scope = prefix + "attention"
        query, value = (graph.add("Transpose", each, perm=SWAP_HEADS) for each in (query, value))
        scores = graph.add("MatMul", query, graph.add("Transpose", key, perm=(0, 2, 3, 1)))
        shares = graph.add("Softmax", graph.add("Add", graph.add("Mul", scores, size**-0.5), bias), axis=-1)
        mixed = graph.add("Transpose", graph.add("MatMul", shares, value), perm=SWAP_HEADS)
        joined = graph.add("Reshape", mixed, [0, 0, self._width])
        attended = self._project(joined, prefix + family.attention_output, self._width)
        x = self._norm(graph.add("Add", attended, x), prefix + family.attention_norm)

        wide, width = graph.linear(x, self._weights, prefix + family.feed_forward[0], self._width)
        op_type, attributes = _ACTIVATIONS[self._config.hidden_act]
        narrow = self._project(graph.add(op_type, wide, **attributes), prefix + family.feed_forward[1], width)
        return self._norm(graph.add("Add", narrow, x), prefix + family.output_norm)

    def _project(self, x: ir.Value, name: str, width: int) -> ir.Value:
        return self._graph.linear(x, self._weights, name, width)[0]

    def _look_up(self, name: str, indices: ir.Value) -> ir.Value:
        table = self._graph.constant(self._weights.read(name, None, self._width), name)
        return self._graph.add("Gather", table, indices)

    def _norm(self, x: ir.Value, name: str) -> ir.Value:
        graph, parts = self._graph, (f"{name}.weight", f"{name}.bias")
        graph.scope = name
        scale, bias = (graph.constant(self._weights.read(part, self._width), part) for part in parts)
        return graph.add("LayerNormalization", x, scale, bias, epsilon=self._config.layer_norm_eps)


def _distance_buckets(distances: np.ndarray) -> np.ndarray:
    """MPNet's bucket for each distance from a query to a key: exact up to 8, then two for each doubling."""
    lengths, half = np.abs(distances), _BUCKETS // 2
    far = _EXACT_DISTANCES + np.floor(2 * np.log2(np.maximum(lengths, 1) / _EXACT_DISTANCES))
    buckets = np.where(lengths < _EXACT_DISTANCES, lengths, np.minimum(far, half - 1))
    return np.asarray(buckets + half * (distances > 0), np.int64)
