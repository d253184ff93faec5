"""The bodies of requests to embed, rerank and classify: OpenAI's, Cohere's and our own.

An unknown field is refused. Other servers' fields change the answer, so ignoring one would be silently wrong.
"""

import json
import re
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from lowbit.bundle.task import TaskKind
from lowbit.errors import InvalidInputError
from lowbit.tasks.inputs import token_ids_error

_Count = Annotated[int, Meta(ge=1, le=1 << 31)]
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_TOKEN_IDS = re.compile(rb'"input"\s*+:[\s\[]++\d')
_MARKS_FOR_AN_INPUT, _MARKS_FOR_FIELDS = 16, 256


class TaskRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str | None, Meta(description="Optional if only one model does the task.")] = None
    version: int | str | None = None
    timeout_seconds: Annotated[float, Meta(gt=0)] | None = None
    """Of no effect if it is longer than the server's own deadline."""


class _WithInput(TaskRequest, kw_only=True):
    input: Annotated[Any, Meta(description="A text, or an image as a `data:` URL, or a list of either.")]
    truncate: Annotated[
        bool | None, Meta(description="Cut a text that is too long, and do not refuse it.")
    ] = None

    def items(self) -> list[Any]:
        return self.input if isinstance(self.input, list) else [self.input]


class EmbedRequest(_WithInput, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    prompt_name: str | None = None
    user: Any = None


class ClassifyRequest(_WithInput, kw_only=True):
    top_k: _Count | None = None


class RerankRequest(TaskRequest, kw_only=True):
    query: Annotated[Any, Meta(extra_json_schema={"type": "string"})]
    documents: Annotated[list[Any], Meta(description="Texts, or objects with a field `text`.")]
    top_n: _Count | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: _Count | None = None
    max_chunks_per_doc: Literal[1] | None = None
    rank_fields: list[Literal["text"]] | None = None
    priority: Any = None

    def items(self) -> list[Any]:
        return [each.get("text", each) if isinstance(each, dict) else each for each in self.documents]


AnyRequest = EmbedRequest | RerankRequest | ClassifyRequest
REQUESTS: dict[TaskKind, type[AnyRequest]] = {
    "embed": EmbedRequest,
    "rerank": RerankRequest,
    "classify": ClassifyRequest,
}


def parse_json(kind: TaskKind, body: bytes | bytearray, max_inputs: int) -> AnyRequest:
    # Parsing makes an object of every value, so a body of very many is refused before that.
    most_marks = _MARKS_FOR_AN_INPUT * max_inputs + _MARKS_FOR_FIELDS
    if len(body) > most_marks and next(islice(_STRING_OR_MARK.finditer(body), most_marks, None), None):
        raise token_ids_error("input") if _TOKEN_IDS.search(body) else _too_many(max_inputs)
    try:
        fields = json.loads(
            body
        )  # Unlike faster parsers, it keeps a lone surrogate for its input to be named.
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"The body is not JSON ({error}); see /docs for its form.") from None
    return parse_fields(kind, fields, max_inputs, strict=True)


def parse_fields(kind: TaskKind, fields: Mapping[str, Any], max_inputs: int, strict: bool) -> AnyRequest:
    """Without ``strict``, numbers and booleans may be strings, as in a form."""
    try:
        request = msgspec.convert(fields, REQUESTS[kind], strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        known = ", ".join(REQUESTS[kind].__struct_fields__)
        raise InvalidInputError(f"The request is wrong ({error}); its fields are {known}.") from None
    items = request.items()
    if not items and kind != "rerank":  # A search may well find no documents.
        raise InvalidInputError("The request has no input; send at least one text or image.")
    if len(items) > max_inputs and not isinstance(items[0], int):
        raise _too_many(max_inputs)
    return request


def _too_many(max_inputs: int) -> InvalidInputError:
    return InvalidInputError(
        f"The request has more than {max_inputs} inputs; split it, or raise --max-inputs."
    )
