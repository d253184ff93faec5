"""Inference over HTTP: reads a request into ``serving.inference``, and writes its reply."""

from typing import Any

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.reply import Reply
from lowbit.api.http.tensors import decode_tensors, read_envelope, tensor_reply
from lowbit.api.http.wire.request import Envelope
from lowbit.runtime.batching import Tensors
from lowbit.serving.inference import Inference
from lowbit.serving.models.served_model import ServedModel


async def infer(exchange: Exchange, model: ServedModel) -> Reply:
    with Inference(model, model.request_timeout_seconds) as inference:
        envelope, feeds = await read_request(exchange, inference)
        outputs = await exchange.wait(inference.run(feeds))
        fields: dict[str, Any] = {
            "model_name": model.name,
            "model_version": str(model.version),
            "id": exchange.request_id if envelope.id is None else envelope.id,
        }
        if parameters := inference.reply_parameters():
            fields["parameters"] = parameters
        return await tensor_reply(fields, outputs, envelope.wants_binary)


async def read_request(exchange: Exchange, inference: Inference) -> tuple[Envelope, Tensors]:
    """Admits the request before reading its body, and checks it before decoding its tensors."""
    charge = inference.admit(exchange.declared_bytes()).charge
    envelope = await read_envelope(exchange, charge, inference.model)
    inference.check(envelope.inputs, envelope.requested, envelope.parameters)
    return envelope, await decode_tensors(envelope, charge)
