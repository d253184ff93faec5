"""MiniLM from the hub, compiled at each precision, served, and called by stock clients."""

import csv
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lowbit
from support import kserve_client
from support.grpc_client import inputs_of
from support.server import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not os.environ.get("LOWBIT_TEST_DATA"), reason="LOWBIT_TEST_DATA is not set"),
]

REPOSITORY, FILE, OUTPUT = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "last_hidden_state"
LEAST_COSINE = {"fp16": 0.9999, "fp8": 0.997, "int4": 0.95}
LARGEST_SHARE_OF_FP32 = {"fp16": 0.52, "fp8": 0.27, "int4": 0.16}


def padded_feeds(sequences):
    ids = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def embed(infer, batches):
    sums = np.concatenate(
        [(infer(feeds) * feeds["attention_mask"][..., None]).sum(axis=1) for feeds in batches]
    )
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def batches():
    """250 sentences from all over STS-B, in padded batches of ten."""
    with Path(os.environ["LOWBIT_TEST_DATA"], "stsb_dev.csv").open(newline="", encoding="utf-8") as file:
        sentences = [row[0] for row in csv.reader(file)][::6]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    sequences = [encode(sentence).ids for sentence in sentences]
    return [padded_feeds(sequences[start : start + 10]) for start in range(0, len(sequences), 10)]


@pytest.fixture(scope="module")
def source():
    return Path(hf_hub_download(REPOSITORY, FILE))


@pytest.fixture(scope="module")
def fp32_embeddings(source, batches):
    session = onnxruntime.InferenceSession(source)
    return embed(lambda feeds: session.run([OUTPUT], feeds)[0], batches)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for precision in LEAST_COSINE:
        lowbit.compile(f"hf://{REPOSITORY}/{FILE}", folder / f"{precision}.lowbit", precision=precision)
    return folder


@pytest.fixture(scope="module")
def server(bundles, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), bundles, "--grpc-port=0") as running:
        yield running


def call_triton(server, model, feeds, binary):
    inputs = [
        triton.InferInput(name, value.shape, "INT64").set_data_from_numpy(value, binary_data=binary)
        for name, value in feeds.items()
    ]
    outputs = None if binary else [triton.InferRequestedOutput(OUTPUT, binary_data=False)]
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer(model, inputs, outputs=outputs)
    assert ("data" not in result.get_output(OUTPUT)) == binary
    return result.as_numpy(OUTPUT)


def call_triton_grpc(server, model, feeds):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        return client.infer(model, inputs_of(feeds)).as_numpy(OUTPUT)


@pytest.fixture(
    scope="module", params=["triton-binary", "triton-json", "triton-grpc", "kserve-json", "kserve-grpc"]
)
def client(request, server):
    """A function of a model's name and its feeds."""
    if request.param == "triton-grpc":
        yield partial(call_triton_grpc, server)
    elif request.param.startswith("triton"):
        yield partial(call_triton, server, binary=request.param == "triton-binary")
    else:
        binary = request.param == "kserve-grpc"
        with kserve_client.kserve_process() as process:
            submit = partial(
                process.submit, kserve_client.infer, server.grpc_address if binary else server.url
            )
            yield lambda model, feeds: submit(model, feeds, binary).result()[OUTPUT]


@pytest.mark.parametrize("precision", LEAST_COSINE)
def test_embeddings_stay_close_to_fp32(precision, client, batches, fp32_embeddings):
    served = embed(partial(client, precision), batches)
    cosine = (served * fp32_embeddings).sum(axis=1).mean()
    print(f"{precision}: mean cosine {cosine:.6f}")
    assert cosine >= LEAST_COSINE[precision]


@pytest.mark.parametrize("precision", LARGEST_SHARE_OF_FP32)
def test_bundle_size(precision, bundles, source):
    share = (bundles / f"{precision}.lowbit").stat().st_size / source.stat().st_size
    print(f"{precision}: {share:.1%} of fp32")
    assert share <= LARGEST_SHARE_OF_FP32[precision]
