"""The routes for text and images, called by OpenAI's client, the SDK and plain HTTP."""

import asyncio
import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import numpy as np
import openai
import pytest

import lowbit
import lowbit_client
from support import bundles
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
from support.server import Server, form, wait_for

KEY = {"Authorization": "Bearer calls"}
TEXTS = ["red fox", "", "a b c d e", "dog sun"]
LONG = " ".join("a" * 15)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    made = {
        "vectors": embedder(folder / "a", prompts={"query": "query: "}),
        "ranker": TextModel(folder / "b", labels=("LABEL_0",)),
        "moods": TextModel(folder / "c", "distilbert", labels=("sad", "glad", "cross")),
        "pets": ImageModel(folder / "d"),
    }
    for name, model in made.items():
        lowbit.compile(model.folder, folder / f"models/{name}.lowbit", precision="fp32")
    bundles.scale(folder / "models/scale.lowbit")
    return SimpleNamespace(folder=folder, **made)


@pytest.fixture(scope="module")
def server(models):
    with Server(models.folder, "models", "--workers", 1, "--api-key", "calls") as running:
        yield running


@pytest.fixture
def stock(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="calls", max_retries=0) as client:
        yield client


@pytest.fixture
def client(server):
    with lowbit_client.Client(server.url, "calls") as connected:
        yield connected


def post(server, path, body, **headers):
    return server.call("POST", path, body, KEY | headers)


def test_openais_client_embeds_and_lists_models(stock, models):
    expected = [models.vectors.vector(text) for text in TEXTS]
    for options in ({}, {"encoding_format": "float"}):
        reply = stock.embeddings.create(model="vectors", input=TEXTS, user="someone", **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=2e-6)
        assert [each.index for each in reply.data] == [0, 1, 2, 3]
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("vectors", 17, 17)
    more = {"prompt_name": "query", "truncate": True}
    (short,) = stock.embeddings.create(model="vectors", input=LONG, dimensions=5, extra_body=more).data
    np.testing.assert_allclose(
        short.embedding, unit(models.vectors.vector(f"query : {LONG[:23]}")[:5]), atol=5e-6
    )

    tasks = {"vectors": "embed", "ranker": "rerank", "moods": "classify", "pets": "classify", "scale": None}
    assert {model.id: model.task for model in stock.models.list()} == tasks
    assert stock.models.retrieve("vectors").max_tokens == 16


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"model": "text-embedding-3-small"}, openai.NotFoundError, "models that can embed are ['vectors']"),
        ({"model": "ranker"}, openai.BadRequestError, "'ranker' is made to rerank, not to embed"),
        ({"model": "scale"}, openai.BadRequestError, "takes only tensors"),
        (
            {"input": ["a", LONG]},
            openai.BadRequestError,
            "Input 1 has 17 tokens, and the model's limit is 16",
        ),
        ({"input": [5, 6]}, openai.BadRequestError, "check_embedding_ctx_length=False"),
        ({"input": [[5, 6] * 500] * 100}, openai.BadRequestError, "check_embedding_ctx_length=False"),
        ({"input": []}, openai.BadRequestError, "no input"),
        ({"input": ["a"] * 2049}, openai.BadRequestError, "more than 2048 inputs"),
        ({"dimensions": 33}, openai.BadRequestError, "from 1 to 32"),
        ({"extra_body": {"input_type": "query"}}, openai.BadRequestError, "unknown field `input_type`"),
        (
            {"extra_headers": {"Authorization": "Bearer x"}},
            openai.AuthenticationError,
            "key is missing or wrong",
        ),
    ],
)
def test_openais_client_shows_the_error(stock, fields, kind, message):
    with pytest.raises(kind) as caught:
        stock.embeddings.create(**{"model": "vectors", "input": "a", **fields})
    assert message in caught.value.body["message"]
    assert set(caught.value.body) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_is_best_first_and_cuts_long_documents(server, models, path):
    body = {
        "query": "red fox",
        "documents": [*TEXTS[:3], {"text": LONG}],
        "top_n": 3,
        "return_documents": True,
    }
    expected = [sigmoid(models.ranker.logits("red fox", text))[0] for text in (*TEXTS[:3], LONG[:21])]
    results = post(server, path, body).ok()["results"]
    assert [each["index"] for each in results] == np.argsort(expected)[::-1][:3].tolist()
    assert [each["document"]["text"] for each in results] == [
        [*TEXTS[:3], LONG][each["index"]] for each in results
    ]
    np.testing.assert_allclose(
        [each["relevance_score"] for each in results], sorted(expected)[:0:-1], atol=2e-6
    )

    (cut,) = post(server, path, {"query": "red", "documents": ["a b c"], "max_tokens_per_doc": 1}).ok()[
        "results"
    ]
    assert cut["relevance_score"] == pytest.approx(sigmoid(models.ranker.logits("red", "a"))[0], abs=2e-6)
    assert post(server, path, {"query": "red", "documents": []}).ok()["results"] == []
    assert "['ranker']" in post(server, path, body | {"model": "rerank-v3.5"}).ok(404)["message"]


def test_images_come_as_data_urls_or_as_files(server, models):
    pixels = [random_pixels(seed) for seed in range(2)]
    files = list(map(image_file, pixels))
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    reply = post(server, "/v1/classify", {"model": "pets", "input": urls, "top_k": 2}).ok()
    for entry, each in zip(reply["data"], pixels, strict=True):
        scores = softmax(models.pets.logits(each))
        best = [(models.pets.labels[i], pytest.approx(scores[i], abs=2e-6)) for i in np.argsort(-scores)[:2]]
        assert [(label["label"], label["score"]) for label in entry["labels"]] == best

    body, headers = form(file=files[0], other=files[1], model=b"pets", top_k=b"2")
    for name in (b"model", b"top_k"):
        body = body.replace(b'"%b"; filename="../x"' % name, b'"%b"' % name)
    assert post(server, "/v1/classify", body, **headers).ok() == reply
    for fields, phrase in [
        ({"input": urls}, "set model to one of ['moods', 'pets']"),
        ({"model": "pets", "input": f"{server.url}/icon.png"}, "fetches no URL"),
        ({"model": "pets", "input": "/etc/hostname"}, "fetches no URL"),
        ({"model": "pets", "input": [urls[0], urls[1][:110]]}, "Input 1 is damaged or cut short"),
        ({"model": "moods", "input": urls}, "is an image, but the model takes text"),
    ]:
        post(server, "/v1/classify", fields).expect(400, "invalid_input", phrase)


@pytest.mark.parametrize("headers", [{}, {"Prefer": "respond-async"}], ids=["direct", "job"])
def test_a_lone_surrogate_in_an_images_url_is_refused(server, headers):
    body = {"model": "pets", "input": "data:image/png;base64,\ud800", "timeout_seconds": 5}
    post(server, "/v1/classify", body, **headers).expect(400, "invalid_input", "Input 0 has a lone surrogate")


@pytest.mark.parametrize(
    ("body", "headers", "status", "phrase"),
    [
        (json.dumps({"input": ["a", "b\ud800"]}), {}, 400, "Input 1 has a lone surrogate"),
        (json.dumps({"input": ["a"] * 100_000}), {}, 400, "more than 2048 inputs"),
        (json.dumps({"input": "a" * 2_000_000, "truncate": True}), {}, 400, "2000000 characters"),
        ("", {"Content-Length": "50000000"}, 413, "--max-task-bytes"),
        (gzip.compress(b" " * 40_000_000, 1), {"Content-Encoding": "gzip"}, 413, "--max-task-bytes"),
        ("[" * 5000, {}, 400, "not JSON"),
        (b'{"input": "\xff"}', {}, 400, "not JSON"),
        ("[]", {}, 400, "Expected `object`"),
        ("--x\r\nnonsense", {"Content-Type": "multipart/form-data; boundary=x"}, 400, ""),
    ],
    ids=range(9),
)
def test_a_bad_body_is_refused(server, body, headers, status, phrase):
    assert phrase in post(server, "/v1/embeddings", body, **headers).ok(status)["error"]["message"]


def test_every_example_works_also_as_a_job_with_the_same_body(server):
    document = server.get("/openapi.json", KEY).ok()
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/classify"):
        operation = document["paths"][path]["post"]
        request = operation["requestBody"]["content"]["application/json"]
        jsonschema.validate(request["example"], request["schema"])
        body = request["example"] | ({"model": "moods"} if "classify" in path else {})
        direct = post(server, path, body, Prefer="wait=10")
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(direct.ok(), schema | {"components": document["components"]})

        headers = {"Prefer": "wait=1, respond-async", "Idempotency-Key": path}
        accepted = post(server, path, body, **headers)
        assert accepted.ok(202)["id"] == post(server, path, body, **headers).ok(202)["id"]
        assert server.get(accepted.headers["Location"] + "?wait=30", KEY).ok()["state"] == "succeeded"
        assert server.get(accepted.headers["Location"] + "/result", KEY).body == direct.body


def test_the_sdk_gives_arrays(client, server, models, tmp_path):
    vectors = [models.vectors.vector(text) for text in TEXTS]
    np.testing.assert_allclose(client.embed(TEXTS), vectors, atol=2e-6)
    np.testing.assert_allclose(client.submit_task("embed", TEXTS).result(), vectors, atol=2e-6)
    relevance = [sigmoid(models.ranker.logits("red", text))[0] for text in TEXTS]
    np.testing.assert_allclose(client.rerank("red", np.array(TEXTS)), relevance, atol=2e-6)
    labels, scores = client.classify([("a b", "fox")], model="moods", top_k=np.int64(1))
    expected = softmax(models.moods.logits("a b", "fox"))
    assert (labels[0, 0], scores[0, 0]) == (
        models.moods.labels[expected.argmax()],
        pytest.approx(expected.max()),
    )

    (path := tmp_path / "a.png").write_bytes(image_file(random_pixels(0)))
    for image in (path, str(path), path.read_bytes()):
        expected = sorted(softmax(models.pets.logits(random_pixels(0))), reverse=True)
        np.testing.assert_allclose(client.classify(image, model="pets").scores, expected, atol=2e-6)
    assert client.embed(str(path), truncate=True).shape == (32,)  # To a text model, a path is text.
    with pytest.raises(lowbit_client.InvalidInputError, match="Input 0 has 17 tokens"):
        client.submit_task("embed", [LONG]).result()
    with pytest.raises(lowbit_client.InvalidInputError, match="lone surrogate"):
        client.embed("\ud800")

    async def embed():
        async with lowbit_client.AsyncClient(server.url, "calls") as awaited:
            return await awaited.embed(TEXTS[0])

    np.testing.assert_allclose(asyncio.run(embed()), vectors[0], atol=2e-6)


def test_a_call_uses_one_value_of_a_variable_and_names_it(tmp_path):
    model, name = embedder(tmp_path / "source"), "encoder.layer.0.output.LayerNorm.bias"
    lowbit.compile(model.folder, tmp_path / "m.lowbit", precision="fp32", variable=name)
    old, body = model.vector("a"), {"input": ["a"] * 200}
    model.weights[name] = np.arange(len(old), dtype=np.float32)
    with Server(tmp_path, "m.lowbit", "--workers", 1) as server, ThreadPoolExecutor() as threads:
        reply = server.call("POST", "/v1/embeddings", {"input": "a"}).ok()
        assert reply["parameters"] == {f"variable.{name}": "compiled"}
        (worker,) = server.workers()
        worker.suspend()
        try:  # the worker has the first pieces, and then gets the new value
            call = server.begin("POST", "/v1/embeddings", body)
            wait_for(lambda: server.metric("lowbit_requests_in_progress") == 1)
            write = threads.submit(server.write, "m", name, {"x": model.weights[name]})
            wait_for(lambda: server.get("/v2/models/m/variables").ok()["variables"][0]["modified"])
        finally:
            worker.resume()
        reply = server.finish(call).ok()
        assert reply["parameters"] == {f"variable.{name}": write.result().ok()["revision"]}
        assert np.abs(model.vector("a") - old).max() > 0.01
        found = [entry["embedding"] for entry in reply["data"]]
        np.testing.assert_allclose(found, [model.vector("a")] * 200, atol=1e-5)
        assert reply["usage"]["total_tokens"] == 3 * 200
        job = server.call("POST", "/v1/embeddings", body, {"Prefer": "respond-async"}).ok(202)
        assert server.result(job).ok() == reply


def test_a_large_request_queues_few_pieces_and_a_bad_neighbour_fails_alone(models, tmp_path):
    texts = [TEXTS[index % 4] for index in range(2048)]
    with Server(tmp_path, models.folder / "models/vectors.lowbit", "--workers", 1, "--truncate") as server:
        (worker,) = server.workers()
        worker.suspend()
        try:
            large = server.begin("POST", "/v1/embeddings", {"input": texts})
            wait_for(lambda: server.metric("lowbit_requests_in_progress") == 1)
            bodies = (
                {"input": LONG},
                {"input": LONG, "truncate": False},
                {"input": "a", "timeout_seconds": 0.05},
            )
            cut, refused, late = (server.begin("POST", "/v1/embeddings", body) for body in bodies)
            assert server.finish(late).ok(504)["error"]["code"] == "deadline_exceeded"
            assert server.metric("lowbit_queued_requests") == 2  # No piece is waiting ahead of them.
        finally:
            worker.resume()
        (entry,) = server.finish(cut).ok()["data"]
        np.testing.assert_allclose(entry["embedding"], models.vectors.vector(LONG[:27]), atol=2e-6)
        assert "17 tokens" in server.finish(refused).ok(400)["error"]["message"]
        found = [entry["embedding"] for entry in server.finish(large).ok()["data"]]
        np.testing.assert_allclose(found, [models.vectors.vector(text) for text in TEXTS] * 512, atol=2e-6)
        assert server.metric("lowbit_requests_total", outcome="success") == 2
