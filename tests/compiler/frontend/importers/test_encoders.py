"""The graphs that lowbit builds from safetensors, against a NumPy oracle."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import lowbit
from lowbit.bundle.reader import open_bundle
from lowbit.runtime.session import read_graph
from support.repositories import LAYERS, WORDS, TextModel, embedder, softmax, write_json

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
LONG = " ".join(np.random.default_rng(0).choice(WORDS[:10], 150))
TEXTS = ["red fox", "", "a b c d e", "dog sun", LONG]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_as_the_oracle_does(family, tmp_path, compiled):
    model = embedder(tmp_path / "m", family, limit=512)
    runner = compiled(model)
    np.testing.assert_allclose(runner.embed(TEXTS), [model.vector(text) for text in TEXTS], atol=2e-6)

    ids = np.array([model.tokens("red fox")[0] + [int(not model.is_bert)] * 3, model.tokens("a b c d e")[0]])
    feeds = {
        "input_ids": ids,
        "attention_mask": np.array([[1] * 4 + [0] * 3, [1] * 7]),
        "token_type_ids": 0 * ids,
    }
    padded = runner.run({spec.name: feeds[spec.name] for spec in runner.inputs})["embedding"]
    np.testing.assert_allclose(padded, [model.vector("red fox"), model.vector("a b c d e")], atol=2e-6)

    with pytest.raises(lowbit.LowbitError, match=f"limit is {200 if model.is_bert else 198};"):
        runner.embed("a " * 200)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_each_family_classifies_texts_and_pairs(family, tmp_path, compiled):
    model = TextModel(tmp_path / "m", family, labels=("no", "maybe", "yes"))
    labels, scores = compiled(model).classify(["red fox", ("a b", "dog sun c")])
    expected = softmax(np.array([model.logits("red fox"), model.logits("a b", "dog sun c")]))
    np.testing.assert_allclose(scores, -np.sort(-expected), atol=2e-6)
    assert labels.tolist() == np.array(model.labels)[np.argsort(-expected)].tolist()


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_the_default_is_int8_with_every_fusion(family, tmp_path):
    model = embedder(tmp_path / "m", family)
    report = lowbit.compile(model.folder, tmp_path / "m.lowbit")
    bundle = open_bundle(tmp_path / "m.lowbit")
    counts = Counter(node.op_type for node in read_graph(bundle)[0].graph.node)
    assert report.precision == "int8"
    assert bundle.manifest.batchable
    assert (counts["Attention"], counts["LayerNorm"]) == (LAYERS, 2 * LAYERS + 1)
    assert not {"Softmax", "Gelu", "Transpose", "LayerNormalization"} & set(counts)

    runner = lowbit.Runner(tmp_path / "m.lowbit")
    together = runner.embed(TEXTS[:4])
    assert min(vector @ model.vector(text) for vector, text in zip(together, TEXTS, strict=False)) > 0.999
    np.testing.assert_array_equal(together, [runner.embed(text) for text in TEXTS[:4]])


def test_weights_may_be_sharded_bfloat16_and_named_as_of_old(tmp_path, compiled):
    model = embedder(tmp_path / "m")
    stored = {}
    for name, array in model.weights.items():
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        stored[f"bert.{old}"] = array.astype(ml_dtypes.bfloat16)
        model.weights[name] = stored[f"bert.{old}"].astype(np.float32)
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, model.folder / shard)
    write_json(model.folder / "model.safetensors.index.json", {"weight_map": shards})
    (model.folder / "model.safetensors").unlink()
    np.testing.assert_allclose(compiled(model).embed("red fox"), model.vector("red fox"), atol=2e-6)
