"""Text and images in, vectors and labels out."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from lowbit_client.errors import InvalidInputError
from lowbit_client.jobs import Handle, JobOperation, idempotency_header
from lowbit_client.operation import Operation, Steps
from lowbit_client.replies import Array
from lowbit_client.routes.base import Routes, Version
from lowbit_client.session import Call, deadline_in
from lowbit_client.task_codec import Classification, RawInput, as_data_url, as_items, read_answer

_PATHS = {"embed": "/v1/embeddings", "rerank": "/v2/rerank", "classify": "/v1/classify"}


class Tasks(Routes):
    """``model`` may be left out when only one served model does the task. ``timeout`` is as in ``infer``."""

    @Operation
    def embed(
        self,
        inputs: RawInput | Iterable[RawInput],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Steps[Array]:
        """A float32 row for each text or image, or one vector for a single input.

        An image is a path or the bytes of a file. A text past the model's limit is refused, unless
        ``truncate`` is set. ``dimensions`` keeps the start of each vector, and normalizes it again.
        """
        items, is_single = as_items(inputs, "inputs")
        fields = {"dimensions": dimensions, "truncate": truncate, "prompt_name": prompt_name}
        vectors: Array = yield from self._answer("embed", items, model, version, timeout, fields)
        return vectors[0] if is_single else vectors

    @Operation
    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Steps[Array]:
        """Each document's relevance from 0 to 1, in the order given. A long document is cut to fit."""
        items = as_items(documents, "documents")[0]
        return self._answer("rerank", items, model, version, timeout, {"query": query})

    @Operation
    def classify(
        self,
        inputs: RawInput | Iterable[RawInput | Sequence[str]],
        *,
        model: str | None = None,
        top_k: int | None = None,
        truncate: bool | None = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Steps[Classification]:
        """``labels`` and ``scores``, best first, with a row for each text, pair of texts or image."""
        items, is_single = as_items(inputs, "inputs")
        fields = {"top_k": top_k, "truncate": truncate}
        best: Classification = yield from self._answer("classify", items, model, version, timeout, fields)
        return Classification(best.labels[0], best.scores[0]) if is_single else best

    @JobOperation
    def submit_task(
        self,
        /,
        task: Literal["embed", "rerank", "classify"],
        inputs: Iterable[RawInput | Sequence[str]],
        *,
        model: str | None = None,
        version: Version = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Steps[Handle[Any]]:
        """One of the three as a durable job. ``fields`` are its other arguments, such as ``query``."""
        if task not in _PATHS:
            raise InvalidInputError(f"task is {task!r}; choose from {', '.join(_PATHS)}.")
        items = as_items(inputs, "inputs")[0]
        if (yield from self._takes_images(task, items, model, math.inf)):
            items = list(map(as_data_url, items))
        call = _call(task, items, {"model": model, "version": version, **fields}, math.inf)
        call.headers = {**call.headers, "Prefer": "respond-async", **idempotency_header(idempotency_key)}
        return (yield from self._start_job(call))

    def _answer(
        self,
        kind: str,
        items: list[Any],
        model: str | None,
        version: Version,
        timeout: float | None,
        fields: dict[str, Any],
    ) -> Steps[Any]:
        deadline = deadline_in(timeout)
        if (yield from self._takes_images(kind, items, model, deadline)):
            items = list(map(as_data_url, items))
        fields |= {"model": model, "version": version}
        if timeout and math.isfinite(timeout):
            fields["timeout_seconds"] = timeout
        return read_answer(kind, (yield from self._session.send(_call(kind, items, fields, deadline))))

    def _takes_images(self, kind: str, items: list[Any], model: str | None, deadline: float) -> Steps[bool]:
        """A string is a text or a path, as the model has it. Only one that names a file leaves a doubt."""
        if kind == "rerank" or not items:
            return False
        if isinstance(items[0], bytes | os.PathLike):
            return True
        if not any(isinstance(item, bytes | os.PathLike) or _names_a_file(item) for item in items):
            return False
        listed = yield from self._session.json(Call("GET", "/v1/models", deadline=deadline), having="data")
        meant = [
            entry
            for entry in listed["data"]
            if entry["task"] == kind and model in (None, entry["id"], entry["source"])
        ]
        return bool(meant) and all(entry["input"] == "image" for entry in meant)


def _names_a_file(item: object) -> bool:
    return isinstance(item, str) and os.path.isfile(os.path.expanduser(item))  # noqa: PTH111, PTH113


def _call(kind: str, items: list[Any], fields: dict[str, Any], deadline: float) -> Call:
    body = {name: value for name, value in fields.items() if value is not None}
    body["documents" if kind == "rerank" else "input"] = items
    if kind == "embed":
        body["encoding_format"] = "base64"
    # A lone surrogate is escaped, for the server to name its input.
    text = json.dumps(body, ensure_ascii=False, default=_plain).encode(errors="backslashreplace")
    return Call(
        "POST", _PATHS[kind], headers={"Content-Type": "application/json"}, content=text, deadline=deadline
    )


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise InvalidInputError(f"{value!r:.40} cannot be sent to a model that takes text; pass strings.")
