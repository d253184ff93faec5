"""The tensor routes: quantize, dequantize and select a scale, through the public Python functions."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np
from fastapi import Request, Response

from lowbit.api.access import Role
from lowbit.api.http.exchange import Exchange
from lowbit.api.http.routes.dependencies import ExchangeOf, make_router
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.http.tensors import decode_tensors, read_envelope, tensor_reply
from lowbit.api.http.wire.request import Parameters
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.registry import DEFAULT_CAST, cast_implied_by, find_cast
from lowbit.formats.casts.scale import select_scale
from lowbit.runtime.batching import Tensors
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.datatypes import DTYPES
from lowbit.serving.errors import DeadlineError, QueueFullError, TooLargeError
from lowbit.serving.scheduling.admission import Admission
from lowbit.serving.settings import QueueLimits

router = make_router("tensors", Role.CALLER)

_PROTOCOL_PARAMETERS = ("binary_data_output", "priority", "timeout")

_Answer = tuple[Tensors, Parameters]
_Operation = Callable[[Tensors, Parameters, int], _Answer]


def _quantize(tensors: Tensors, options: Parameters, _: int) -> _Answer:
    cast = find_cast(options.pop("format", DEFAULT_CAST.name))
    options = _unscaled(options, cast.encode_options)
    _expect(f"Quantizing to {cast.family}", tensors, ("x",), options, cast.encode_options)
    facts: Parameters = {"format": cast.name}
    if "log2_scale" in cast.encode_options:
        facts["log2_scale"] = options.get("log2_scale", 0)
    return dict(zip(cast.tensors, cast.encode(tensors["x"], **options), strict=True)), facts


def _dequantize(tensors: Tensors, options: Parameters, max_bytes: int) -> _Answer:
    cast = find_cast(options.pop("format", cast_implied_by(tensors).name))
    options = _unscaled(options, cast.decode_options)
    _expect(f"Dequantizing {cast.family}", tensors, cast.tensors, options, cast.decode_options)
    if "dtype" in options:
        options["dtype"] = _float_type(options["dtype"])
    parts = [tensors[name] for name in cast.tensors]
    value_bytes = np.dtype(options.get("dtype", cast.decoded_type)).itemsize
    _check_output(parts[0].size * cast.codes_per_element * value_bytes, max_bytes)
    return {"x": cast.decode(*parts, **options)}, {}


def _scale(tensors: Tensors, options: Parameters, _: int) -> _Answer:
    name = options.pop("format", None)
    _expect("Selecting a scale", tensors, ("x",), options, ("method",))
    return {}, dataclasses.asdict(select_scale(tensors["x"], name, **options))


def _unscaled(options: Parameters, known: tuple[str, ...]) -> Parameters:
    """Drops a log2_scale of 0, which /v2/scale answers even for a format that has none."""
    return {
        name: value for name, value in options.items() if name in known or (name, value) != ("log2_scale", 0)
    }


def _float_type(name: Any) -> np.dtype:
    for datatype, dtype in DTYPES.items():
        if dtype.kind == "f" and name in (datatype, dtype.name):
            return dtype
    raise InvalidInputError(f"dtype is {name!r}; use float16, float32 or float64.")


def _expect(
    task: str, tensors: Tensors, names: tuple[str, ...], options: Parameters, known: tuple[str, ...]
) -> None:
    """Checks input and option names. Ignoring a misspelt option would give plausible, wrong numbers."""
    if set(tensors) != set(names):
        raise InvalidInputError(f"{task} takes the inputs {list(names)}, not {list(tensors)}.")
    for option in options:
        if option not in known:
            raise InvalidInputError(f"{task} has no parameter {option!r}; it takes {['format', *known]}.")


def _check_output(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise TooLargeError(
            f"The result would take {size_bytes} bytes and the limit is {max_bytes};"
            " split the input or raise --max-tensor-bytes."
        )


class TensorQueue:
    """The tensor routes' shared queue. It has a model's limits, and uses at most half of the CPUs."""

    def __init__(self, limits: QueueLimits) -> None:
        self.admission = Admission(limits.max_queue_requests, limits.max_queue_bytes)
        self._timeout_seconds = limits.request_timeout_seconds
        self._turns = asyncio.Semaphore(max(1, cpu_quota() // 2))

    @contextlib.asynccontextmanager
    async def turn(self, exchange: Exchange) -> AsyncIterator[None]:
        """Waits for a free CPU, until the deadline passes or the caller disconnects."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        acquiring = asyncio.create_task(self._turns.acquire())
        acquiring.add_done_callback(lambda _: None if granted.done() else granted.set_result(None))
        try:
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    await exchange.wait(granted)
            except TimeoutError:
                raise DeadlineError(
                    f"The request waited {self._timeout_seconds:g} s behind other requests; retry it, or"
                    " raise --request-timeout-seconds."
                ) from None
            yield
        finally:
            if not acquiring.cancel():
                self._turns.release()


async def _answer(operation: _Operation, request: Request, exchange: Exchange) -> Response:
    queue: TensorQueue = request.app.state.tensor_queue
    max_bytes = exchange.limits.max_tensor_bytes
    try:
        with contextlib.closing(queue.admission.admit(exchange.declared_bytes())) as ticket:
            envelope = await read_envelope(exchange, ticket.charge)
            options = {
                name: value
                for name, value in envelope.parameters.items()
                if name not in _PROTOCOL_PARAMETERS and value is not None
            }
            async with queue.turn(exchange):
                inputs = await decode_tensors(envelope, ticket.charge)
                outputs, parameters = await asyncio.to_thread(operation, inputs, options, max_bytes)
                if unknown := [name for name in envelope.requested if name not in outputs]:
                    raise InvalidInputError(f"There is no output {unknown[0]!r}; ask for {list(outputs)}.")
                wanted = {name: outputs[name] for name in envelope.requested or outputs}
                reply_id = exchange.request_id if envelope.id is None else envelope.id
                fields = {"id": reply_id, "parameters": parameters}
                return await tensor_reply(fields, wanted, envelope.wants_binary)
    except QueueFullError:
        raise QueueFullError(
            "The tensor routes' queue is full; retry shortly, or raise --max-queue-requests or"
            " --max-queue-bytes."
        ) from None


def _example(sent: list[Any], options: Parameters, answered: list[Any], facts: Parameters) -> dict[str, Any]:
    return {
        "openapi_extra": schemas.envelope_body({"inputs": sent, "parameters": options}),
        "responses": schemas.envelope_responses({"parameters": facts, "outputs": answered}),
    }


_FLOATS = {"name": "x", "datatype": "FP32", "shape": [3], "data": [0.5, -1.25, 96.0]}
_CODES = {"name": "x", "datatype": "UINT8", "shape": [3], "data": [64, 202, 124]}
_SCALED = {"format": "e4m3fnuz", "log2_scale": 1}
_CHOSEN = {"format": "e4m3fnuz", "log2_scale": -4, "mse": 0.0}


@router.post("/v2/quantize", **_example([_FLOATS], _SCALED, [_CODES], _SCALED))
async def quantize(request: Request, exchange: ExchangeOf) -> Response:
    """Rounds `x * 2^log2_scale` to an fp8 `format`, as UINT8 codes; `nan_on_overflow: false` saturates.

    With `format: "int8"`, rounds the matrix `x` in groups of 64 to `codes` and `scale`.
    With `format: "int4"`, packs the matrix `x` in groups of `group_size` to `packed`, `scale` and `bias`.
    """
    return await _answer(_quantize, request, exchange)


@router.post("/v2/dequantize", **_example([_CODES], _SCALED | {"log2_scale": -1}, [_FLOATS], {}))
async def dequantize(request: Request, exchange: ExchangeOf) -> Response:
    """Decodes the codes `x` of an fp8 `format` to `dtype`, times `2^log2_scale`.

    Given `codes` and `scale` instead, decodes them to an FP32 matrix; given `packed`, `scale` and `bias`, to
    an FP16 one.
    """
    return await _answer(_dequantize, request, exchange)


@router.post("/v2/scale", **_example([_FLOATS], {"method": "mse"}, [], _CHOSEN))
async def scale(request: Request, exchange: ExchangeOf) -> Response:
    """Selects the `log2_scale` for `x` by `method`, mse or amax, and the fp8 `format` unless it is given.

    With `format: "int8"`, gives the `mse` of the scales that `/v2/quantize` chooses for the matrix `x`.
    """
    return await _answer(_scale, request, exchange)
