"""The programs in examples/, as a user runs them, beside the fp32 models on stock ONNX Runtime."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from docs.pages import ROOT
from support.server import environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MINILM = "Xenova/all-MiniLM-L6-v2"
# Read now: the tests change the present folder.
MODELS, DATA = (
    Path(os.environ.get(f"LOWBIT_TEST_{name}") or "absent").resolve() for name in ("MODELS", "DATA")
)


def run(program, server, *arguments):
    command = [sys.executable, ROOT / "examples" / program, "--url", server.url, *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_sentences_become_embeddings(server):
    import onnxruntime  # after lowbit, which turns its telemetry off

    sentences = ["A man plays the guitar.", "Someone is making music.", "The market fell.", "naïve " * 400]
    sentences += [f"We counted {count} sheep{', again' * (count % 5)}." for count in range(32)]
    lines = run("embed_sentences.py", server, *sentences, "--save", "embeddings.npy")
    assert float(lines[1].split()[0]) > float(lines[2].split()[0]) + 0.3

    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_pretrained(MINILM).compile()
    for sentence, embedding in zip(sentences, np.load("embeddings.npy"), strict=True):
        ids = tokenizer.encode(sentence, padding=None, truncation=None).ids
        ids = np.array([[*ids[:-1][:255], ids[-1]]], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        expected = session.run(None, feeds)[0][0].mean(axis=0)
        assert embedding @ expected / np.linalg.norm(expected) > 0.99

    assert run("embed_sentences.py", server, "Once more.") == [" 1.000  Once more."]
    assert list(server.index("minilm")) == [1]


@pytest.mark.skipif(not (MODELS / "resnet50.onnx").exists(), reason="LOWBIT_TEST_MODELS has no resnet50.onnx")
@pytest.mark.skipif(not (DATA / "imagenet").exists(), reason="LOWBIT_TEST_DATA has no imagenet/")
def test_jpegs_become_classes(server):
    def classify(*arguments):
        lines = run("classify_images.py", server, *arguments)
        return [int(re.search(r"\(class (\d+),", line)[1]) for line in lines]

    images = sorted((DATA / "imagenet").glob("*.jpg"))[::10]
    found = classify(*images, "--onnx", MODELS / "resnet50.onnx")
    labels = [int(path.name.split("_")[0]) for path in images]
    assert np.mean(np.equal(found, labels)) >= 0.8

    # As a phone saves it: on its side, with a tag that says so.
    with Image.open(images[0]) as image:
        tags = Image.Exif()
        tags[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save("phone.jpg", exif=tags, quality=95)
    assert classify("phone.jpg") == found[:1]
