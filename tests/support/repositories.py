"""Tiny random models in the hub's layout, each with an independent oracle in float64 NumPy."""

import io
import json
import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image
from safetensors.numpy import save_file

WIDTH, HEADS, LAYERS, POSITIONS = 32, 4, 2, 200
WORDS = [*"abcdefghij", "cafe", "red", "fox", "dog", "sun", "query", "##s", ":", "猫"]
BERT_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
ROBERTA_VOCABULARY = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *WORDS]

# For each family: query, key, value, attention's output and norm, the two dense layers and their norm.
_BERT = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense"
    " attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
)
_PARTS = {
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1"
    " ffn.lin2 output_layer_norm",
    "mpnet": "attention.attn.q attention.attn.k attention.attn.v attention.attn.o attention.LayerNorm"
    " intermediate.dense output.dense output.LayerNorm",
}
_HEADS = {"bert": ("bert.pooler.dense", "classifier"), "distilbert": ("pre_classifier", "classifier")}


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


class TextModel:
    """An encoder, or with ``labels`` a sequence classifier. Its texts are ``WORDS`` and spaces."""

    def __init__(self, folder, family="bert", labels=(), seed=0, limit=16, **config):
        self.folder, self.family, self.labels = folder, family, labels
        self.is_bert = family in ("bert", "distilbert")
        self.vocabulary = BERT_VOCABULARY if self.is_bert else ROBERTA_VOCABULARY
        self.prefix = family.removeprefix("xlm-") + "." if labels else ""
        self.head = _HEADS.get(family, ("classifier.dense", "classifier.out_proj"))
        self.weights, self._rng = {}, np.random.default_rng(seed)
        self._make_weights()
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
        if family == "distilbert":
            sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS}
        stated = {
            "model_type": family,
            "architectures": ["TinyForSequenceClassification" if labels else "TinyModel"],
            "max_position_embeddings": POSITIONS,
            "pad_token_id": 0 if self.is_bert else 1,
            **({"id2label": dict(enumerate(labels))} if labels else {}),
        }
        write_json(folder / "config.json", stated | sizes | config)
        kind = "BertTokenizer" if self.is_bert else "MPNetTokenizer"
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind, "model_max_length": limit})
        (folder / "vocab.txt").write_text("\n".join(self.vocabulary) + "\n", "utf-8")
        save_file(self.weights, folder / "model.safetensors")

    def with_modules(self, *modules, **settings):
        """Each module is its class, then its configuration and weights if it has them."""
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, (kind, *files) in enumerate(modules, 1):
            listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
            if files:
                write_json(self.folder / listed[-1]["path"] / "config.json", files[0])
            if files[1:]:
                save_file(files[1], self.folder / listed[-1]["path"] / "model.safetensors")
        write_json(self.folder / "modules.json", listed)
        write_json(self.folder / "config_sentence_transformers.json", settings)
        return self

    def tokens(self, text, second=None):
        """The ids and their types."""
        first, end = (2, 3) if self.is_bert else (0, 2)
        ids = [first, *map(self.vocabulary.index, text.split()), end]
        if second is None:
            return ids, [0] * len(ids)
        rest = [*([] if self.is_bert else [end]), *map(self.vocabulary.index, second.split()), end]
        return ids + rest, [0] * len(ids) + [int(self.is_bert)] * len(rest)

    def hidden(self, text, second=None):
        ids, types = self.tokens(text, second)
        count, get = len(ids), lambda name: self.weights.get(self.prefix + name)
        x = get("embeddings.word_embeddings.weight")[ids].astype(np.float64)
        x += get("embeddings.position_embeddings.weight")[np.arange(count) + (0 if self.is_bert else 2)]
        if (table := get("embeddings.token_type_embeddings.weight")) is not None:
            x += table[types]
        x, bias = self._norm(x, self.prefix + "embeddings.LayerNorm"), 0
        if (table := get("encoder.relative_attention_bias.weight")) is not None:
            bias = table[[[_bucket(j - i) for j in range(count)] for i in range(count)]].transpose(2, 0, 1)
        for q, k, v, out, norm, up, down, last in self._layers():
            q, k, v = (self._linear(x, name).reshape(count, HEADS, -1) for name in (q, k, v))
            shares = softmax(np.einsum("ihd,jhd->hij", q, k) / math.sqrt(WIDTH / HEADS) + bias)
            x = self._norm(
                x + self._linear(np.einsum("hij,jhd->ihd", shares, v).reshape(count, -1), out), norm
            )
            wide = self._linear(x, up)
            x = self._norm(
                x + self._linear(wide * (1 + np.vectorize(math.erf)(wide / 2**0.5)) / 2, down), last
            )
        return x

    def vector(self, text):
        """Mean pooling, normalized."""
        return unit(self.hidden(text).mean(axis=0))

    def logits(self, text, second=None):
        x = self._linear(self.hidden(text, second)[0], self.head[0])
        return self._linear(np.maximum(x, 0) if self.family == "distilbert" else np.tanh(x), self.head[1])

    def _layers(self):
        stack = "transformer" if self.family == "distilbert" else "encoder"
        parts = _PARTS.get(self.family, _BERT).split()
        return [[f"{self.prefix}{stack}.layer.{index}.{part}" for part in parts] for index in range(LAYERS)]

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _norm(self, x, name):
        centred = x - x.mean(-1, keepdims=True)
        return (
            centred / x.std(-1, keepdims=True) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
        )

    def _make_weights(self):
        def add(name, *shape, mean=0.0, spread=1.0):
            self.weights[name] = self._rng.normal(mean, spread, shape).astype(np.float32)

        def layer(name, outputs, inputs=None):
            if inputs:
                add(f"{name}.weight", outputs, inputs, spread=inputs**-0.5)
            else:
                add(f"{name}.weight", outputs, mean=1, spread=0.1)
            add(f"{name}.bias", outputs, spread=0.1)

        add(self.prefix + "embeddings.word_embeddings.weight", len(self.vocabulary), WIDTH)
        add(self.prefix + "embeddings.position_embeddings.weight", POSITIONS, WIDTH)
        if self.family == "mpnet":
            add(self.prefix + "encoder.relative_attention_bias.weight", 32, HEADS)
        elif self.family != "distilbert":
            add(self.prefix + "embeddings.token_type_embeddings.weight", 1 + self.is_bert, WIDTH)
        layer(self.prefix + "embeddings.LayerNorm", WIDTH)
        for *attention, norm, up, down, last in self._layers():
            for name in attention:
                layer(name, WIDTH, WIDTH)
            layer(up, 2 * WIDTH, WIDTH)
            layer(down, WIDTH, 2 * WIDTH)
            layer(norm, WIDTH)
            layer(last, WIDTH)
        if self.labels:
            layer(self.head[0], WIDTH, WIDTH)
            layer(self.head[1], len(self.labels), WIDTH)


def embedder(folder, family="bert", seed=0, limit=16, **settings):
    pooling = ("Pooling", {"pooling_mode_mean_tokens": True})
    return TextModel(folder, family, seed=seed, limit=limit).with_modules(pooling, ("Normalize",), **settings)


class ImageModel:
    """A linear classifier of 8 by 8 pixels, which comes as an ONNX file."""

    labels = ("cat", "dog", "<b>owl</b>")

    def __init__(self, folder, **preprocessor):
        self.folder = folder
        self.matrix = np.random.default_rng(0).normal(0, 0.1, (3 * 8 * 8, 3)).astype(np.float32)
        config = {"model_type": "vit", "architectures": ["ViTForImageClassification"]}
        write_json(folder / "config.json", config | {"id2label": dict(enumerate(self.labels))})
        write_json(folder / "preprocessor_config.json", {"size": 8} | preprocessor)
        graph = helper.make_graph(
            [
                helper.make_node("Flatten", ["pixel_values"], ["x"]),
                helper.make_node("MatMul", ["x", "w"], ["logits"]),
            ],
            "linear",
            [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, 8, 8])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 3])],
            [numpy_helper.from_array(self.matrix, "w")],
        )
        save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            folder / "model.onnx",
        )

    def logits(self, pixels):
        """``pixels`` is uint8 of (8, 8, 3)."""
        return (pixels / 127.5 - 1).transpose(2, 0, 1).reshape(-1) @ self.matrix


def random_pixels(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _bucket(distance):
    starts = (*range(9), 12, 16, 23, 32, 46, 64, 91)
    return sum(abs(distance) >= start for start in starts) - 1 + 16 * (distance > 0)
