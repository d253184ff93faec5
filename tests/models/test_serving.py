"""The README's command on the real hub, with the stock clients and the programs in examples/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lowbit_client import Client
from support.server import Server, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NAMES = ("hf://sentence-transformers/all-MiniLM-L6-v2", "hf://cross-encoder/ms-marco-MiniLM-L6-v2")
TEXTS = ["A man plays the guitar.", "Someone is making music.", "The market fell."]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started a second time, with the hub unreachable."""
    folder = tmp_path_factory.mktemp("hub")
    with Server(folder, *NAMES, seconds=1200):
        pass
    offline = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(folder / "empty")}
    with Server(folder, *NAMES, "--api-key", "calls", env=offline) as running:
        yield running


def output(*command, **env):
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_stock_clients_get_answers_and_errors(server, libraries):
    found = json.loads(output(libraries, Path(__file__).with_name("stock_clients.py"), server.url))
    with Client(server.url, "calls") as client:
        vectors, scores = client.embed(TEXTS), client.rerank("What happened to the market?", TEXTS)
    np.testing.assert_array_equal(np.float32(found["openai"]), vectors)
    np.testing.assert_array_equal(np.float32(found["langchain"]), vectors)
    assert found["cohere 1"] == [[index, scores[index]] for index in np.argsort(-scores)]
    assert found["cohere 2"] == found["cohere 1"][:2]
    assert scores.argmax() == 2
    for name, (kind, phrase) in {
        "openai, too long": ("BadRequestError", "302 tokens"),
        "langchain, ids": ("BadRequestError", "check_embedding_ctx_length=False"),
        "cohere, unknown model": ("NotFoundError", "ms-marco-MiniLM-L6-v2"),
        "cohere, wrong key": ("UnauthorizedError", "The key is missing or wrong"),
    }.items():
        assert found[name].startswith(kind)
        assert phrase in found[name]


def test_the_example_embeds_sentences(server):
    text = output(
        sys.executable, EXAMPLES / "embed_sentences.py", *TEXTS, LOWBIT_URL=server.url, LOWBIT_API_KEY="calls"
    )
    same, near, far = (float(line.split()[0]) for line in text.splitlines())
    assert same == 1
    assert near > far + 0.3


@pytest.mark.skipif(not os.environ.get("LOWBIT_TEST_DATA"), reason="LOWBIT_TEST_DATA is not set")
def test_the_example_classifies_images(libraries, tmp_path):
    output(
        libraries, "-m", "lowbit", "compile", "hf://microsoft/resnet-50", "-o", tmp_path / "resnet-50.lowbit"
    )
    photo = Path(os.environ["LOWBIT_TEST_DATA"], "imagenet/000_n01440764.jpg")
    with Server(tmp_path, "resnet-50.lowbit") as server:
        assert "tench" in output(
            sys.executable, EXAMPLES / "classify_images.py", photo, LOWBIT_URL=server.url
        )
