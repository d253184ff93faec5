"""Models from the hub against sentence-transformers, transformers and timm, on raw text and images."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lowbit
from lowbit.bundle.reader import open_bundle
from lowbit.tasks.inputs import make_inputs
from lowbit.tasks.model import Task

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not os.environ.get("LOWBIT_TEST_DATA"), reason="LOWBIT_TEST_DATA is not set"),
]

DATA = Path(os.environ.get("LOWBIT_TEST_DATA", ""))
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT, RESNET = "google/vit-base-patch16-224", "microsoft/resnet-50"
MODERNBERT = "answerdotai/ModernBERT-base"
AWKWARD = [
    "Crème brûlée à São Paulo, ÅNGSTRÖM; ﬁn İ",
    "東京の天気は晴れです。 Привет, мир! مرحبا بالعالم नमस्ते",
    "I 🥰 it 👨‍👩‍👧 🇳🇴",
    "",
    "  two  spaces,\ttabs\r\nand\0control \N{NO-BREAK SPACE}characters ",
    "[SEP] <s> <pad> <mask> [MASK] stay text or not, as the library has it",
]


@pytest.fixture
def bundle(libraries, tmp_path):
    """Compiles a model by its name. PyTorch is there only for the architectures that need it."""

    def compile(name, *options, exported=False):
        python, output = libraries if exported else sys.executable, tmp_path / "model.lowbit"
        subprocess.run(
            [python, "-m", "lowbit", "compile", f"hf://{name}", "-o", output, *options], check=True
        )
        return output

    yield compile
    (tmp_path / "model.lowbit").unlink(missing_ok=True)


@pytest.fixture
def library(libraries, tmp_path):
    def answer(name, kind, inputs):
        order = json.dumps({"name": name, "kind": kind, "inputs": inputs}).encode()
        script = Path(__file__).with_name("library_answers.py")
        subprocess.run([libraries, script, tmp_path / "answers.json"], input=order, check=True)
        return json.loads((tmp_path / "answers.json").read_text())

    return answer


def sentence_pairs():
    with (DATA / "stsb_dev.csv").open(newline="", encoding="utf-8") as file:
        return [row[:2] for row in csv.reader(file)]


def photos():
    return [str(path) for path in sorted((DATA / "imagenet").iterdir())]


def awkward_texts(limit):
    """The last two are exactly at the limit, and past it."""
    prose = " ".join(first for first, _ in sentence_pairs()[::10])
    return AWKWARD + ([" ".join(["a"] * (limit - 2)), prose] if limit <= 512 else [prose[:1500]])


def token_ids(path, items, **options):
    task = Task.of(open_bundle(path))
    return [each.ids for each in task.encoder.encode(make_inputs(task.spec, items, truncate=True, **options))]


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def assert_same_vectors(actual, expected):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print("largest relative error", errors.max())
    assert errors.max() < 1e-4


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        (MINILM, 256),
        (MPNET, 384),
        ("FacebookAI/roberta-base", 512),
        ("FacebookAI/xlm-roberta-base", 512),
        (MODERNBERT, 8192),
    ],
)
def test_fp32_embeds_as_sentence_transformers_does(name, limit, bundle, library):
    path = bundle(name, "--precision", "fp32", "--pooling", "mean", exported=name == MODERNBERT)
    texts = awkward_texts(limit)
    expected = library(name, "embed", texts)
    assert open_bundle(path).manifest.task.text.max_tokens == limit
    assert token_ids(path, texts) == expected["ids"]
    assert_same_vectors(lowbit.Runner(path).embed(texts, truncate=True), np.array(expected["answers"]))


def test_fp32_reranks_as_sentence_transformers_does(bundle, library):
    path, documents = bundle(MS_MARCO, "--precision", "fp32"), awkward_texts(512)
    for query in ("Où est la crème brûlée? 🥰", documents[-1][:1500]):
        expected = library(MS_MARCO, "rerank", [[query, document] for document in documents])
        assert token_ids(path, documents, query=query) == expected["ids"]
        np.testing.assert_allclose(
            lowbit.Runner(path).rerank(query, documents), expected["answers"], rtol=1e-4
        )


def test_fp32_classifies_text_as_transformers_does(bundle, library):
    path, texts = bundle(SST2, "--precision", "fp32"), awkward_texts(512)
    expected = library(SST2, "classify", texts)
    labels, scores = lowbit.Runner(path).classify(texts, truncate=True)
    assert token_ids(path, texts) == expected["ids"]
    assert labels[:, 0].tolist() == expected["labels"]
    np.testing.assert_allclose(scores, expected["answers"], atol=1e-5)


@pytest.mark.parametrize("name", [VIT, RESNET, "timm/resnet18.a1_in1k"])
def test_fp32_classifies_images_as_its_library_does(name, bundle, library):
    runner, paths = lowbit.Runner(bundle(name, "--precision", "fp32", exported=True)), photos()[::25]
    expected = library(name, "classify_images", paths)
    labels, scores = runner.classify(paths, top_k=5)
    assert labels[:, 0].tolist() == expected["labels"]
    np.testing.assert_allclose(scores, expected["answers"], atol=2e-5)


def test_fp32_embeds_images_as_transformers_does(bundle, library):
    name, paths = "facebook/dinov2-small", photos()[::50]
    runner = lowbit.Runner(bundle(name, "--precision", "fp32", exported=True))
    assert_same_vectors(runner.embed(paths), np.array(library(name, "embed_images", paths)["answers"]))


@pytest.mark.parametrize("name", [MINILM, MPNET])
def test_the_default_keeps_the_vectors(name, bundle, library):
    texts = AWKWARD + [first for first, _ in sentence_pairs()[::6]]
    found = cosines(
        lowbit.Runner(bundle(name)).embed(texts), np.array(library(name, "embed", texts)["answers"])
    )
    print("mean cosine", found.mean(), "least", found.min())
    assert found.mean() >= 0.999


def test_the_default_picks_the_same_best_document(bundle, library):
    """A query's documents are the partners of ten neighbouring sentences, which share its subject."""
    pairs, runner = sentence_pairs(), lowbit.Runner(bundle(MS_MARCO))
    cases = [
        (pairs[at][0], [second for _, second in pairs[at : at + 10]]) for at in range(0, len(pairs) - 10, 10)
    ]
    scores = library(MS_MARCO, "rerank", [[query, each] for query, documents in cases for each in documents])
    expected = np.reshape(scores["answers"], (-1, 10)).argmax(axis=1)
    same = [
        documents[runner.rerank(query, documents).argmax()] == documents[best]
        for (query, documents), best in zip(cases, expected, strict=True)
    ]
    print("same best document", sum(same), "of", len(same))
    assert np.mean(same) >= 0.98


@pytest.mark.parametrize("name", [SST2, VIT, RESNET])
def test_the_default_gives_the_same_labels(name, bundle, library):
    lines = (DATA / "sst2_dev.tsv").read_text("utf-8").splitlines()
    inputs, kind = (
        ([line.split("\t")[0] for line in lines[::2]], "classify")
        if name == SST2
        else (photos(), "classify_images")
    )
    labels = lowbit.Runner(bundle(name, exported=name != SST2)).classify(inputs, top_k=1).labels[:, 0]
    same = labels == np.array(library(name, kind, inputs)["labels"])
    print("same label", same.sum(), "of", len(same))
    assert same.mean() >= 0.99
