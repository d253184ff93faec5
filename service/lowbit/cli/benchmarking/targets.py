"""What ``lowbit bench`` calls: a bundle or an ONNX file in this process, or a model on a server."""

import math
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import orjson

from lowbit.api.http.wire.datatypes import DATATYPES, DTYPES
from lowbit.api.protocol.binary_data import encode_binary
from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.samples import MOST_SYNTHETIC_VALUES, guess_shape, make_inputs
from lowbit.bundle.signature import check_names, check_shapes
from lowbit.cli.benchmarking.baseline import Call, OnnxModel
from lowbit.cli.benchmarking.remote import Remote
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.kernels.library import active_isa
from lowbit.runtime.quota import cpu_quota
from lowbit.runtime.session import Session

Shapes = Mapping[str, tuple[int, ...]]

_SERVER_CONCURRENCY = 16


@dataclass(frozen=True)
class Target:
    title: str
    isa: str
    feeds: dict[str, np.ndarray]
    concurrency: int
    connect: Callable[[], AbstractContextManager[Call]]
    """Opens a connection for one thread, and gives a function that makes one request on it."""


def time_calls(target: Target, callers: int, seconds: float) -> tuple[list[float], float]:
    """The seconds that each call took, and that all took together."""

    def keep_calling(_: int) -> list[float]:
        times: list[float] = []
        with target.connect() as call:
            while (before := time.perf_counter()) < started + seconds or not times:
                call()
                times.append(time.perf_counter() - before)
        return times

    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        latencies = [each for times in pool.map(keep_calling, range(callers)) for each in times]
    return latencies, time.perf_counter() - started


def open_target(target: str, shapes: Shapes, threads: int, api_key: str | None) -> Target:
    if target.startswith(("http://", "https://")):
        return server_target(target, shapes, api_key)
    return (onnx_target if target.lower().endswith(".onnx") else bundle_target)(target, shapes, threads)


def onnx_target(path: str, shapes: Shapes, threads: int) -> Target:
    model = OnnxModel(path, threads)
    feeds, concurrency = _feeds(model.inputs, {}, shapes), max(1, cpu_quota() // threads)
    return Target(path, "ONNX Runtime's", feeds, concurrency, lambda: nullcontext(model.call_with(feeds)))


def bundle_target(path: str, shapes: Shapes, threads: int) -> Target:
    bundle = open_bundle(path)
    session, feeds = Session(bundle, threads), _feeds(bundle.manifest.inputs, bundle.manifest.samples, shapes)
    concurrency = max(1, cpu_quota() // threads)
    return Target(path, active_isa(), feeds, concurrency, lambda: nullcontext(lambda: session.run(feeds)))


def server_target(url: str, shapes: Shapes, api_key: str | None) -> Target:
    server = Remote(url, api_key)
    try:
        isa = server.ask("GET", "/v2").get("isa", "unknown")
        path = server.model_path or _only_model(server)
        metadata = server.ask("GET", path)
        specs = [_spec(entry) for entry in metadata["inputs"]]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, LowbitError):
            raise
        raise InvalidInputError(
            f"{url} does not answer as an inference server; check the address."
        ) from error
    feeds = _feeds(specs, {}, shapes)
    data = [encode_binary(value) for value in feeds.values()]
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[x.dtype],
            "shape": x.shape,
            "parameters": {"binary_data_size": len(raw)},
        }
        for (name, x), raw in zip(feeds.items(), data, strict=True)
    ]
    text = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    body, headers = b"".join([text, *data]), {"Inference-Header-Content-Length": str(len(text))}

    @contextmanager
    def connect() -> Iterator[Call]:
        with closing(server.connection()) as connection:
            yield lambda: server.send(connection, "POST", f"{path}/infer", body, headers)

    return Target(f"{metadata['name']} at {server.host}", isa, feeds, _SERVER_CONCURRENCY, connect)


def _only_model(server: Remote) -> str:
    names = sorted({entry["name"] for entry in server.ask("GET", "/v2/models/stats")["model_stats"]})
    if len(names) != 1:
        raise InvalidInputError(f"The server has the models {names}; add /v2/models/NAME to the URL.")
    return f"/v2/models/{urllib.parse.quote(names[0], safe='')}"


def _spec(entry: dict[str, Any]) -> TensorSpec:
    dtype = DTYPES[entry["datatype"]]
    shape = [None if size < 0 else size for size in entry["shape"]]
    return msgspec.convert(
        {"name": entry["name"], "dtype": "string" if dtype.hasobject else dtype.name, "shape": shape},
        TensorSpec,
    )


def _feeds(
    specs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec], shapes: Shapes
) -> dict[str, np.ndarray]:
    check_names(specs, {*shapes, *(spec.name for spec in specs)})
    recipes = {}
    for spec in specs:
        is_image = len(spec.shape or ()) == 4
        guessed = guess_shape(spec, 1, 224 if is_image else 16, is_image)
        recipe = samples.get(spec.name) or SampleSpec(guessed, low=1, high=1)
        shape = shapes.get(spec.name, recipe.shape)
        if -1 in shape:
            raise InvalidInputError(f"The shape of {spec.name!r} has a free size; give every size.")
        recipes[spec.name] = msgspec.structs.replace(recipe, shape=shape)
    check_shapes(specs, {name: recipe.shape for name, recipe in recipes.items()})
    if sum(math.prod(recipe.shape) for recipe in recipes.values()) > MOST_SYNTHETIC_VALUES:
        raise InvalidInputError("The test inputs would hold over 2^27 values; give a smaller --input-shape.")
    return make_inputs(specs, recipes)
