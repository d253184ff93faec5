"""Reading and replacing a served model's variables."""

import contextlib
import dataclasses
import math
from typing import Annotated, Any

from fastapi import Path, Query, Response

from lowbit.api.access import Role
from lowbit.api.http.routes.dependencies import (
    ExchangeOf,
    ModelOf,
    ServiceOf,
    changes,
    make_router,
    model_route,
)
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.http.schemas.management import Variable, Variables
from lowbit.api.http.strict import check_envelope
from lowbit.api.http.tensors import decode_tensors, read_envelope, tensor_reply
from lowbit.api.http.wire.request import Parameters
from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.variables import Value, tensor_forms
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.fp8 import checked_log2_scale
from lowbit.formats.casts.registry import find_cast
from lowbit.serving.datatypes import DATATYPES
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.models.variables import COMPILED
from lowbit.serving.settings import Bytes
from lowbit.serving.telemetry.audit import log_change

router = make_router("variables", Role.ADMIN)

_ONE = "/variables/{variable:path}"
_VariableOf = Annotated[str, Path(examples=["W"])]
_PARAMETERS = ("format", "group_size", "log2_scale")
_FLOAT64_BYTES = 8
_JSON_NUMBER_BYTES = 32
_EXAMPLE = {"name": "x", "shape": [3, 3]}


@model_route(router, "GET", "/variables")
async def list_variables(model: ModelOf) -> Variables:
    variables = model.variables
    return Variables(
        variables=[_describe(spec, variables.revision(name)) for name, spec in variables.specs.items()]
    )


@model_route(
    router,
    "GET",
    _ONE,
    responses=schemas.envelope_responses(
        {
            "model_name": "m",
            "model_version": "1",
            "parameters": {"format": "e4m3fnuz", "log2_scale": 0},
            "outputs": [{**_EXAMPLE, "datatype": "UINT8", "data": [64, 0, 0, 0, 72, 0, 0, 0, 76]}],
        }
    ),
)
async def read_variable(
    model: ModelOf, variable: _VariableOf, binary: Annotated[bool, Query()] = False
) -> Response:
    """Exactly what was last written, in the variable's own format and logical shape."""
    spec = model.variables.spec(variable)
    value = await model.variables.read(spec)
    parameters: dict[str, Any] = {"format": spec.format}
    if value.log2_scale is not None:
        parameters["log2_scale"] = value.log2_scale
    if spec.group_size:
        parameters["group_size"] = spec.group_size
    fields = {"model_name": model.name, "model_version": str(model.version), "parameters": parameters}
    return await tensor_reply(fields, dict(value.tensors), lambda _: binary)


@model_route(
    router,
    "PUT",
    _ONE,
    dependencies=[changes()],
    openapi_extra=schemas.envelope_body(
        {"inputs": [{**_EXAMPLE, "datatype": "FP32", "data": [1, 0, 0, 0, 2, 0, 0, 0, 3]}]}
    ),
)
async def write_variable(
    model: ModelOf, variable: _VariableOf, exchange: ExchangeOf, service: ServiceOf
) -> Variable:
    """Takes what a read returns, or floats to round. Answers once every worker has the value."""
    spec, limits = model.variables.spec(variable), exchange.limits
    # A variable may be larger than any request; its own size is then the limit.
    values = math.prod(spec.shape)
    max_tensor_bytes = Bytes(max(limits.max_tensor_bytes, values * _FLOAT64_BYTES))
    exchange.limits = dataclasses.replace(limits, max_tensor_bytes=max_tensor_bytes)
    exchange.size_limit = min(
        (limits.max_body_bytes + values * _JSON_NUMBER_BYTES, "--max-body-bytes"),
        (limits.max_upload_bytes, "--max-upload-bytes"),
    )
    envelope = await read_envelope(exchange)
    await check_envelope(envelope, model, _PARAMETERS)
    log2_scale = _check_parameters(spec, envelope.parameters)
    tensors = await decode_tensors(envelope)
    value = Value({"x": tensors[spec.name]} if list(tensors) == [spec.name] else tensors, log2_scale)
    async with service.staging.folder() as scratch:
        revision = await model.variables.write(spec, value, scratch)
    _log_change("write_variable", model, spec, revision)
    await service.registry.refresh_variables(model.name, model.bundle.digest)
    return _describe(spec, revision)


@model_route(router, "DELETE", _ONE, dependencies=[changes(body=False)])
async def reset_variable(model: ModelOf, variable: _VariableOf, service: ServiceOf) -> Variable:
    """Goes back to the compiled value."""
    spec = model.variables.spec(variable)
    await model.variables.reset(spec)
    _log_change("reset_variable", model, spec, COMPILED)
    await service.registry.refresh_variables(model.name, model.bundle.digest)
    return _describe(spec, COMPILED)


def _check_parameters(spec: VariableSpec, parameters: Parameters) -> int | None:
    """Checks the parameters against the variable, and returns log2_scale."""
    given = parameters.get("format", spec.format)
    with contextlib.suppress(InvalidInputError):
        given = find_cast(given).name  # it may have several spellings
    if given != spec.format:
        raise InvalidInputError(
            f"Variable {spec.name!r} is {spec.format}, not {given!r}; send that format, or floats."
        )
    if parameters.get("group_size") not in (None, spec.group_size):
        raise InvalidInputError(
            f"Variable {spec.name!r} has group_size {spec.group_size or None}, not"
            f" {parameters['group_size']!r}; send that, or floats."
        )
    log2_scale = parameters.get("log2_scale")
    return None if log2_scale is None else checked_log2_scale(log2_scale)


def _log_change(event: str, model: ServedModel, spec: VariableSpec, revision: str) -> None:
    message = f"Set variable {spec.name!r} of {model.label} to revision {revision}"
    log_change(event, message, model.name, model.version, variable=spec.name, revision=revision)


def _describe(spec: VariableSpec, revision: str) -> Variable:
    return Variable(
        name=spec.name,
        format=spec.format,
        shape=list(spec.shape),
        placement=spec.placement,
        group_size=spec.group_size or None,
        modified=revision != COMPILED,
        revision=revision,
        tensors=[
            schemas.TensorMetadata(name=name, datatype=DATATYPES[dtype], shape=list(shape))
            for name, (dtype, shape) in tensor_forms(spec).items()
        ],
    )
