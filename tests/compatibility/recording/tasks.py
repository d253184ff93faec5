"""Records text and image bundles, and a data folder with a hub model, a staged version and their jobs."""

import shutil
from pathlib import Path

import numpy as np

import lowbit
from compatibility.recording.data_folder import LONG_TTL, slow_clock
from compatibility.surface import output_of, task_answers, task_inputs
from lowbit_client import Client
from support.hub import local_hub
from support.repositories import WORDS, ImageModel, TextModel, embedder, image_file, random_pixels
from support.server import Server, wait_for

_HUB_NAME = "owner/embedder"
_TEXTS = ["red fox", "猫 a b c dog"]
_IMAGE = np.frombuffer(image_file(random_pixels(0, 12, 10)), np.uint8)
_CALLS = {
    "embedder": {"task": "embed", "inputs": _TEXTS, "keywords": {"prompt_name": "query"}},
    "reranker": {"task": "rerank", "inputs": _TEXTS, "keywords": {"query": "sun"}},
    "classifier": {"task": "classify", "inputs": _TEXTS, "keywords": {"top_k": 2}},
    "images": {"task": "classify", "inputs": [_IMAGE], "keywords": {}},
}


def write_repositories():
    embedder(Path("embedder"), limit=32, prompts={"query": "query : "})
    TextModel(Path("reranker"), labels=["score"])
    TextModel(Path("classifier"), labels=["red", "green", "blue"], seed=1)
    ImageModel(Path("images"))
    random = np.random.default_rng(5)
    Path("texts.txt").write_text("".join(f"{' '.join(random.choice(WORDS[:15], 5))}\n" for _ in range(64)))


def record_tasks(folder):
    """The bundles are fp32, in which every CPU gives nearly the same answers through many layers."""
    bundles = {name: folder / "bundles" / f"{name}.lowbit" for name in _CALLS}
    calls = {}
    for name, call in _CALLS.items():
        output_of("compile", name, "-o", bundles[name], "--precision", "fp32")
        calls[name] = call | {"answers": task_answers(lowbit.Runner(bundles[name]), call)}

    options = (f"hf://{_HUB_NAME}", "--workers", 1, "--shutdown-delay-seconds", 60, *LONG_TTL)
    traced = {"OTEL_TRACES_EXPORTER": "console", "OTEL_TRACES_SAMPLER": "always_on"}
    with (
        local_hub({_HUB_NAME: Path("embedder")}, Path("hub-cache").absolute()) as hub,
        Server(Path("tasks").absolute(), *options, env=hub | traced | slow_clock()) as server,
        Client(server.url) as client,
    ):
        for name in ("reranker", "classifier", "images"):
            client.upload(name, bundles[name])
        client.upload("classifier", bundles["reranker"], default=False)
        record = {"calls": calls, "hub_name": _HUB_NAME, "index": client.index()}
        record["finished_job"] = _submit(client, "classifier")
        deleted = _submit(client, "reranker")
        for job_id in (record["finished_job"], deleted):
            client.job(job_id).result(timeout=60)
        client.job(deleted).delete_result()
        record["job_without_result"] = deleted
        server.process.terminate()  # A server that is stopping accepts jobs, but starts none.
        wait_for(lambda: not client.ready())
        record["queued_jobs"] = {name: _submit(client, name) for name in _CALLS}
        server.kill()
    shutil.copytree(server.data_dir, folder / "tasks/lowbit-data")
    return record


def _submit(client, name):
    call = _CALLS[name]
    return client.submit_task(call["task"], task_inputs(call), model=name, **call["keywords"]).id
