"""Bodies of the routes that embed, rerank and classify, for the OpenAPI document."""

from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field

from lowbit.api.http.wire.task_request import REQUESTS
from lowbit.bundle.task import TaskKind

_EXAMPLES = {
    "embed": {"input": ["A red fox.", "A dog in the sun."]},
    "rerank": {"query": "red fox", "documents": ["A dog in the sun.", "A red fox."], "top_n": 1},
    "classify": {"input": ["A red fox."], "top_k": 2},
}
_FORM = {
    "type": "object",
    "properties": {
        "file": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "model": {"type": "string"},
    },
}


class OpenAiErrorDetail(BaseModel):
    message: str
    type: str = Field(examples=["invalid_request_error"])
    param: str | None
    code: str


class OpenAiError(BaseModel):
    error: OpenAiErrorDetail


class _Reply(BaseModel):
    parameters: dict[str, str] | None = Field(
        None, description="For a model with variables: `variable.NAME` is the revision that was used."
    )


class Usage(BaseModel):
    prompt_tokens: int = Field(description="The model's own tokens, special ones included; 0 for images.")
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="As a string, base64 of little-endian float32.")


class Embeddings(_Reply):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float = Field(ge=0, le=1)
    document: dict[Literal["text"], str] | None = Field(None, description="With `return_documents`.")


class Ranking(_Reply):
    results: list[RankedDocument] = Field(description="Best first.")
    model: str
    meta: dict[str, Any]


class Label(BaseModel):
    label: str
    score: float


class Labelled(BaseModel):
    index: int
    labels: list[Label] = Field(description="Best first.")


class Classifications(_Reply):
    data: list[Labelled]
    model: str
    usage: Usage


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="When its bundle was written, in seconds since 1970.")
    owned_by: str
    task: TaskKind | None = Field(description="Null for a model that takes only tensors.")
    input: Literal["text", "image", "tensors"]
    source: str | None = Field(
        default=None, description="`OWNER/REPO`, which also names the model in a request."
    )
    dimensions: int | None = None
    max_tokens: int | None = None
    prompts: list[str] = []


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


def request_body(kind: TaskKind) -> dict[str, Any]:
    (schema,) = msgspec.json.schema(REQUESTS[kind])["$defs"].values()
    content: dict[str, Any] = {"application/json": {"schema": schema, "example": _EXAMPLES[kind]}}
    if kind != "rerank":
        content["multipart/form-data"] = {"schema": _FORM}
    return {"requestBody": {"required": True, "content": content}}
