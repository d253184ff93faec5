"""A task's checked request, and the body of its reply. A job stores the first, and then the second."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterable

import msgspec
import numpy as np
import orjson

from lowbit.bundle.task import TaskSpec
from lowbit.serving.inference import Inference
from lowbit.serving.tasks.spreading import Spread
from lowbit.tasks import answers
from lowbit.tasks.answers import Rows
from lowbit.tasks.inputs import Inputs

_INLINE_VALUES = 32 << 10  # about a millisecond of work
_VALUES_IN_A_LABEL = 16


class TaskCall(msgspec.Struct, frozen=True):
    """Jobs store this and its ``Inputs``, so either may only gain fields, at the end and with defaults."""

    inputs: Inputs
    timeout_seconds: float
    dimensions: int | None = None
    as_base64: bool = False
    top: int | None = None
    """How many documents or labels to return."""
    return_documents: bool = False


async def answer(
    inference: Inference,
    call: TaskCall,
    wait: Callable[[asyncio.Future[Rows]], Awaitable[Rows]] = lambda result: result,
) -> bytes:
    """The reply as JSON. ``wait`` awaits the work, and may give it up."""
    task = inference.model.manifest.task
    assert task is not None
    rows = await wait(Spread(inference, task, call.inputs).result)
    common: dict[str, object] = {"model": inference.model.name}
    if parameters := inference.reply_parameters():
        common["parameters"] = parameters
    if rows.values.size * (1 if task.kind == "embed" else _VALUES_IN_A_LABEL) > _INLINE_VALUES:
        return await asyncio.to_thread(_REPLIES[task.kind], common, task, call, rows)
    return _REPLIES[task.kind](common, task, call, rows)


def _embeddings(common: dict[str, object], task: TaskSpec, call: TaskCall, rows: Rows) -> bytes:
    """OpenAI's form."""
    vectors = answers.shortened(rows.values, call.dimensions).astype("<f4", copy=False)
    data = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row).decode() if call.as_base64 else row,
        }
        for index, row in enumerate(vectors)
    )
    usage = {"prompt_tokens": rows.tokens, "total_tokens": rows.tokens}
    return _json("data", data, object="list", **common, usage=usage)


def _ranking(common: dict[str, object], task: TaskSpec, call: TaskCall, rows: Rows) -> bytes:
    """Cohere's form."""
    scores = answers.relevance(task, rows.values)
    results = (
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": call.inputs.items[index]}} if call.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: call.top].tolist()
    )
    return _json("results", results, **common, meta={"tokens": {"input_tokens": rows.tokens}})


def _labels(common: dict[str, object], task: TaskSpec, call: TaskCall, rows: Rows) -> bytes:
    best = answers.best_labels(task, rows.values, call.top)
    data = (
        {
            "index": index,
            "labels": [{"label": a, "score": b} for a, b in zip(labels, scores.tolist(), strict=True)],
        }
        for index, (labels, scores) in enumerate(zip(*best, strict=True))
    )
    return _json("data", data, **common, usage={"prompt_tokens": rows.tokens, "total_tokens": rows.tokens})


def _json(key: str, entries: Iterable[object], **fields: object) -> bytes:
    """Entries are encoded one by one, so that a thread which encodes many lets the event loop run."""
    listed = b",".join(orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY) for entry in entries)
    return orjson.dumps({key: orjson.Fragment(b"[%b]" % listed), **fields})


_REPLIES = {"embed": _embeddings, "rerank": _ranking, "classify": _labels}
