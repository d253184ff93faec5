"""embed, rerank and classify on a Runner."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import lowbit
from support.repositories import (
    ImageModel,
    TextModel,
    embedder,
    image_file,
    random_pixels,
    sigmoid,
    softmax,
    unit,
)


def running(model):
    lowbit.compile(model.folder, model.folder / "m.lowbit", precision="fp32")
    return model, lowbit.Runner(model.folder / "m.lowbit")


@pytest.fixture(scope="module")
def embedding(tmp_path_factory):
    return running(embedder(tmp_path_factory.mktemp("embedder")))


@pytest.fixture(scope="module")
def reranking(tmp_path_factory):
    return running(TextModel(tmp_path_factory.mktemp("reranker"), labels=("LABEL_0",)))


def words(count, word="a"):
    return " ".join([word] * count)


def test_many_texts_keep_their_order(embedding):
    model, runner = embedding
    rng = np.random.default_rng(0)
    distinct = [" ".join(rng.choice(list("abcdef"), count)) for count in range(15)]
    chosen = rng.integers(0, 15, 700)
    expected = np.array([model.vector(text) for text in distinct])[chosen]
    np.testing.assert_allclose(runner.embed(np.array(distinct)[chosen]), expected, atol=2e-6)
    assert runner.embed([]).shape == (0, 32)


def test_text_is_normalized_as_bert_does(embedding):
    model, runner = embedding
    np.testing.assert_allclose(runner.embed("CAFÉS猫\0 🙂"), model.vector("cafe ##s 猫 [UNK]"), atol=2e-6)


def test_a_long_text_is_refused_unless_it_may_be_cut(embedding):
    model, runner = embedding
    with pytest.raises(lowbit.LowbitError, match=r"Input 1 has 17 tokens.*limit is 16.*truncate.*--truncate"):
        runner.embed([words(14), words(15)])
    np.testing.assert_allclose(
        runner.embed(words(14) + " b", truncate=True), model.vector(words(14)), atol=2e-6
    )


def test_dimensions_cuts_and_normalizes_again(embedding):
    model, runner = embedding
    np.testing.assert_allclose(runner.embed("fox", dimensions=5), unit(model.vector("fox")[:5]), atol=5e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runner: runner.embed(["a", "b\ud800"]), "Input 1 has a lone surrogate at character 1"),
        (lambda runner: runner.embed([[101, 7]]), "token ids.*check_embedding_ctx_length=False"),
        (lambda runner: runner.embed(["a", None]), "Input 1 is None, but the model takes text"),
        (lambda runner: runner.embed({"a"}), "inputs is a set"),
        (lambda runner: runner.embed("data:image/png;base64,AAAA"), "is an image, but the model takes text"),
        (lambda runner: runner.embed("a" * 1_000_001, truncate=True), "1000001 characters"),
        (lambda runner: runner.embed("a", dimensions=33), "from 1 to 32"),
        (lambda runner: runner.classify("a"), "made to embed, not to classify"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(embedding, call, message):
    with pytest.raises(lowbit.LowbitError, match=message):
        call(embedding[1])


@pytest.mark.parametrize(
    ("given", "kept"),
    [((2, 3), (2, 3)), ((2, 30), (2, 11)), ((30, 2), (11, 2)), ((20, 20), (6, 7)), ((21, 20), (7, 6))],
)
def test_a_pair_is_cut_longest_first(reranking, given, kept):
    model, runner = reranking
    expected = sigmoid(model.logits(words(kept[0]), words(kept[1], "b")))
    np.testing.assert_allclose(runner.rerank(words(given[0]), [words(given[1], "b")]), expected, atol=2e-6)


def test_a_refused_text_is_freed_without_a_collection(embedding):
    runner, text = embedding[1], words(50_000)  # Its tokens take 400 kB.
    runner.embed("a")
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            with pytest.raises(lowbit.LowbitError, match="50002 tokens"):
                runner.embed(text)
        assert tracemalloc.get_traced_memory()[0] < 200_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_images_are_paths_or_bytes(tmp_path):
    model, runner = running(ImageModel(tmp_path))
    pixels = [random_pixels(seed) for seed in range(3)]
    for index in (1, 2):
        (tmp_path / f"{index}.png").write_bytes(image_file(pixels[index]))
    labels, scores = runner.classify(
        [image_file(pixels[0]), tmp_path / "1.png", f"{tmp_path}/2.png"], top_k=1
    )
    expected = softmax(np.array([model.logits(each) for each in pixels]))
    assert labels[:, 0].tolist() == [model.labels[index] for index in expected.argmax(axis=1)]
    np.testing.assert_allclose(scores[:, 0], expected.max(axis=1), atol=2e-6)
    with pytest.raises(lowbit.LowbitError, match="fetches no URL"):
        runner.classify("http://127.0.0.1/cat.jpg")
    with pytest.raises(lowbit.LowbitError, match=r"Input 0 cannot be read.*absent\.png"):
        runner.classify(tmp_path / "absent.png")


def test_tensors_alone_load_neither_tokenizers_nor_pillow():
    modules = "sys, lowbit.runtime.runner, lowbit.workers.child"
    program = f"import {modules}; sys.exit(bool({{'tokenizers', 'PIL'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
