"""Calibration and evaluation on lines of text, JSON lines and folders of images."""

import json

import numpy as np
import pytest

import lowbit
from lowbit.compiler.evaluation import evaluate
from lowbit.compiler.frontend.importers import read_source
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.samples.calibration_data import read_samples
from lowbit.compiler.verification.limits import Limits
from lowbit.report.text import describe_evidence
from support.repositories import ImageModel, TextModel, embedder, image_file, random_pixels


def reader(made):
    model = prepare(read_source(made.folder), {}, ())
    return lambda data: read_samples(data, model.inputs, model.task)


def sentences(seed, count):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(list("abcdefghij"), 6)) for _ in range(count)]


def test_text_gives_the_same_ids_however_it_is_saved(tmp_path):
    model = embedder(tmp_path / "m")
    read, expected = reader(model), [model.tokens(text)[0] for text in ("cafe 猫", "a " * 14)]
    texts = ["Café 猫", "a " * 30]
    for name, content in {
        "plain.txt": "\n".join(texts),
        "windows.txt": "\ufeff" + "\r\n\r\n".join(texts) + "\r\n",
        "objects.jsonl": "\n".join(json.dumps({"text": text, "label": 1}) for text in texts),
        "strings.jsonl": "\n".join(map(json.dumps, texts)),
        "upload.npz": "\n".join(json.dumps({"text": text}) for text in texts),
        "spaced": "\n".join(f'{{ "text": "{text}" }}' for text in texts),
    }.items():
        (tmp_path / name).write_bytes(content.encode())
        assert [sample["input_ids"][0].tolist() for sample in read(tmp_path / name)] == expected
    assert [sample["input_ids"][0].tolist() for sample in read(texts)] == expected
    (tmp_path / "prose").write_text('[a] fox\n{"b": "c"}\ndog')
    assert len(read(tmp_path / "prose")) == 3
    np.savez(tmp_path / "arrays.npz", **read(texts)[0])
    assert read(tmp_path / "arrays.npz")[0]["input_ids"].tolist() == expected[:1]

    for name, content, message in [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "fox".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"\n \n", "holds no samples"),
        ("a.csv", b"fox,1", "is a table"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "Line 2 of a.jsonl is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "Line 1 of a.jsonl: it is not a text"),
        ("upload", json.dumps([{"text": "a"}], indent=2).encode(), "Line 1 of upload is not JSON"),
        ("upload", b'[{"text": "a"}, {"text": "b"}]', "Line 1 of upload: it is not a text"),
        ("upload", b'```json\n{"text": "a"}\n{"text": "b"}\n```', "Line 1 of upload is not JSON"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(lowbit.LowbitError, match=message):
            read(tmp_path / name)


def test_a_reranker_takes_queries_with_documents(tmp_path):
    model = TextModel(tmp_path / "m", labels=("LABEL_0",))
    read, path = reader(model), tmp_path / "pairs.jsonl"
    lines = [{"query": "a", "documents": ["b", "c"]}, {"query": "a", "document": "d"}, ["a", "e"]]
    path.write_text("\n".join(map(json.dumps, lines)))
    found = [(sample["input_ids"][0].tolist(), sample["token_type_ids"][0].tolist()) for sample in read(path)]
    assert found == [model.tokens("a", document) for document in "bcde"]
    with pytest.raises(
        lowbit.LowbitError, match="Sample 0 of calibration: a query and a document are needed"
    ):
        read(["a"])


def test_a_folder_gives_its_images_and_nothing_else(tmp_path):
    read, folder = reader(ImageModel(tmp_path / "m")), tmp_path / "photos"
    (folder / "cats").mkdir(parents=True)
    for seed, name in enumerate(("a.png", "cats/b.PNG")):
        (folder / name).write_bytes(image_file(random_pixels(seed)))
    for name in ("._a.png", "Thumbs.db"):
        (folder / name).write_bytes(b"other")
    expected = [(random_pixels(seed) / 127.5 - 1).transpose(2, 0, 1)[None] for seed in range(2)]
    np.testing.assert_allclose([sample["pixel_values"] for sample in read(folder)], expected, atol=1e-6)
    (folder / "c.jpg").write_bytes(b"other")
    with pytest.raises(lowbit.LowbitError, match=r"c\.jpg of photos: it is not an image"):
        read(folder)


def test_the_report_and_eval_give_the_cosine_of_the_final_vector(tmp_path):
    model, path = embedder(tmp_path / "m"), tmp_path / "m.lowbit"
    report = lowbit.compile(model.folder, path, calibration=sentences(0, 40))
    assert (report.task, report.measured_on, report.samples) == ("embed", "calibration", 10)
    assert f"mean cosine of {report.outputs[0].cosine:.6f}" in describe_evidence(report)

    others = sentences(1, 20)
    cosines = (lowbit.Runner(path).embed(others) * [model.vector(text) for text in others]).sum(axis=1)
    (output,) = evaluate(path, model.folder, others, Limits()).outputs
    assert output.cosine == pytest.approx(cosines.mean(), abs=2e-7)
    assert output.cosine < 1 - 2e-6
