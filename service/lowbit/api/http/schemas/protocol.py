"""The Open Inference Protocol's bodies. Those with tensors are only described here; ``wire`` parses them."""

from typing import Any

from pydantic import BaseModel, Field

from lowbit.serving.datatypes import DTYPES


class Error(BaseModel):
    error: str = Field(description="One sentence naming the cause and the fix.")
    code: str = Field(description="A stable name for the kind of error.", examples=["invalid_input"])


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool


class ModelReady(Ready):
    name: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]
    isa: str = Field(description="The instruction set that the kernels use.", examples=["avx2"])


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(examples=["FP32"])
    shape: list[int] = Field(description="-1 is a free size.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str = Field(examples=["TYPE_FP32"])
    dims: list[int] = Field(description="Without the batch axis when max_batch_size is not 0.")


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int = Field(description="Most rows joined into one run; 0 if requests run alone.")
    input: list[TensorConfig]
    output: list[TensorConfig]
    instance_group: list[dict[str, str | int]]
    parameters: dict[str, dict[str, str]]


class Duration(BaseModel):
    count: int = 0
    ns: int = 0


class BatchStatistics(BaseModel):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class Percentiles(BaseModel):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Failures(BaseModel):
    count: int
    last_code: str = Field(examples=["invalid_input"])
    seconds_ago: float


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since 1970, or 0.")
    inference_count: int = Field(description="Rows answered.")
    execution_count: int = Field(description="Batches run.")
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]
    latency_ms: dict[str, Percentiles] = Field(
        description="For request, queue and compute, over the 10 seconds up to the latest request."
    )
    outcomes: dict[str, int]
    job_outcomes: dict[str, int] = Field(description="Of the jobs that this server has run.")
    failures_in_a_row: Failures | None = Field(description="Requests and jobs, since one last succeeded.")
    workers: int
    busy_workers: int
    queued: int


class Statistics(BaseModel):
    model_stats: list[ModelStatistics]


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _content(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    binary = {
        "type": "string",
        "format": "binary",
        "description": "The JSON, of Inference-Header-Content-Length bytes, then raw tensors.",
    }
    return {
        "application/json": {"schema": schema, "example": example},
        "application/octet-stream": {"schema": binary},
    }


_TEXT = {"type": "string"}
_PARAMETERS = {"type": "object"}
_TENSORS = {
    "type": "array",
    "items": _object(
        ["name", "datatype", "shape"],
        name=_TEXT,
        datatype={"type": "string", "enum": list(DTYPES)},
        shape={"type": "array", "items": {"type": "integer", "minimum": 0}},
        data={"type": "array", "items": {}, "description": "Flat, or nested as the shape says."},
        parameters=_PARAMETERS,
    ),
}


_EXAMPLE_TENSOR = {"datatype": "FP32", "shape": [1, 3], "data": [0.5, 1.5, 2.5]}
INFERENCE_EXAMPLE = {"inputs": [{"name": "x", **_EXAMPLE_TENSOR}]}
RESPONSE_EXAMPLE = {"model_name": "m", "model_version": "1", "outputs": [{"name": "y", **_EXAMPLE_TENSOR}]}
_RESPONSE = _object(
    ["outputs"], model_name=_TEXT, model_version=_TEXT, id=_TEXT, parameters=_PARAMETERS, outputs=_TENSORS
)


def envelope_body(example: dict[str, Any]) -> dict[str, Any]:
    """Describes a request with tensors, for a route's ``openapi_extra``."""
    outputs = {"type": "array", "items": _object(["name"], name=_TEXT, parameters=_PARAMETERS)}
    schema = _object(["inputs"], id=_TEXT, parameters=_PARAMETERS, inputs=_TENSORS, outputs=outputs)
    return {"requestBody": {"required": True, "content": _content(schema, example)}}


def envelope_responses(example: dict[str, Any]) -> dict[int | str, dict[str, Any]]:
    """Describes a reply with tensors, for a route's ``responses``."""
    return {200: {"description": "The output tensors.", "content": _content(_RESPONSE, example)}}


def job_result_responses() -> dict[int | str, dict[str, Any]]:
    compiled = _object(
        ["model_name", "model_version", "report"],
        model_name=_TEXT,
        model_version=_TEXT,
        staged={"type": ["string", "null"]},
        report={"type": "object"},
    )
    content = _content({"anyOf": [_RESPONSE, compiled]}, RESPONSE_EXAMPLE)
    return {200: {"description": "The output tensors, or what a compile made.", "content": content}}


def optional_body(kind: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    """Describes a JSON body that the route parses itself, for its ``openapi_extra``."""
    content = {"application/json": {"schema": kind.model_json_schema(), "example": example}}
    return {"requestBody": {"required": False, "content": content}}
