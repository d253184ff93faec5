"""Synchronous inference: admit, read, check against the signature, queue, reply."""

import time

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.reply import Reply
from lowbit.api.http.tensors import decode_tensors, read_envelope, tensor_reply
from lowbit.api.http.wire.datatypes import DATATYPES
from lowbit.api.http.wire.envelope import Envelope
from lowbit.bundle.signature import check_names, check_shapes
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import InternalError
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.settings import Settings
from lowbit.serving.telemetry.metrics import SUCCESS


async def infer(exchange: Exchange, model: ServedModel, settings: Settings) -> Reply:
    started = time.monotonic()
    outcome = InternalError.code
    try:
        model.check_ready()
        expected_bytes = exchange.declared_bytes(settings.max_body_bytes, "--max-body-bytes")
        with model.admission.admit(expected_bytes) as ticket:
            envelope = await read_envelope(exchange, settings, ticket.charge)
            names = check_request(envelope, model)
            seconds = timeout_seconds(envelope, settings.request_timeout_seconds)
            feeds = await decode_tensors(envelope, ticket.charge)
            outputs = await exchange.wait(model.submit(feeds, names, seconds))
            fields = {
                "model_name": model.name,
                "model_version": str(model.version),
                "id": exchange.request_id if envelope.id is None else envelope.id,
            }
            reply = await tensor_reply(fields, outputs, envelope.wants_binary)
        outcome = SUCCESS
        return reply
    except LowbitError as error:
        outcome = error.code
        raise
    finally:
        model.metrics.record_request(outcome, time.monotonic() - started)


def check_request(envelope: Envelope, model: ServedModel) -> tuple[str, ...]:
    """Checks names, types and shapes, and returns the names of the outputs to compute."""
    specs = model.manifest.inputs
    check_names(specs, envelope.inputs)
    shapes = {}
    for spec in specs:
        found = envelope.inputs[spec.name]
        if found.dtype != spec.numpy_dtype:
            raise InvalidInputError(
                f"Input {spec.name!r} has datatype {DATATYPES[found.dtype]}, but the model expects"
                f" {DATATYPES[spec.numpy_dtype]}."
            )
        shapes[spec.name] = found.shape
    check_shapes(specs, shapes)
    if envelope.parameters.get("sequence_id"):
        raise InvalidInputError("lowbit keeps no state between requests; remove the parameter sequence_id.")
    for name in envelope.requested:
        if name not in model.output_names:
            raise InvalidInputError(
                f"The model has no output {name!r}; its outputs are {list(model.output_names)}."
            )
    return tuple(envelope.requested) or model.output_names


def timeout_seconds(envelope: Envelope, longest_seconds: float) -> float:
    microseconds = envelope.parameters.get("timeout", 0)
    if type(microseconds) not in (int, float) or microseconds < 0:
        raise InvalidInputError(
            f"The parameter timeout must be a number of microseconds, not {microseconds!r}."
        )
    return float(min(microseconds, longest_seconds * 1e6)) / 1e6 or longest_seconds
