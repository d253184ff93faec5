"""Checks the inputs of embed, rerank and classify, and cuts them into pieces of about one batch each."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from lowbit.bundle.task import TaskKind, TaskSpec
from lowbit.errors import InvalidInputError

MAX_TEXT_CHARACTERS = 1_000_000
"""A longer text is refused unread, even with ``truncate``: tokenizing it would hold up a worker."""

_CHARACTERS_PER_TOKEN = 4
_SPECIAL_TOKENS = 2


class Inputs(msgspec.Struct, array_like=True, frozen=True):
    """A checked call, or a piece of one."""

    items: list[Any]
    """Texts or pairs of texts; or images, each the bytes of a file, a ``data:`` URL or a ``Path``."""
    positions: list[int]
    """Where each item stands in the whole call."""
    query: str | None = None
    """For reranking, where the items are the documents."""
    prompt: str = ""
    truncate: bool = False
    max_document_tokens: int | None = None

    def name(self, index: int) -> str:
        """What an error message calls an item."""
        return f"{'Input' if self.query is None else 'Document'} {self.positions[index]}"


def require_task(task: TaskSpec | None, kind: TaskKind, model: str = "The model") -> TaskSpec:
    if task is None:
        raise InvalidInputError(
            f"{model} takes only tensors; to {kind} with it, compile it from hf://OWNER/REPO or a folder in"
            " the hub's layout, so that the bundle holds its tokenizer or image preprocessing."
        )
    if task.kind != kind:
        raise InvalidInputError(f"{model} is made to {task.kind}, not to {kind}; use another model.")
    return task


def check_count(name: str, value: object, most: int | None = None) -> None:
    """Checks an optional positive integer, such as ``top_k``."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or int(value) < 1
        or (most and int(value) > most)
    ):
        wanted = f"an integer from 1 to {most}" if most else "a positive integer"
        raise InvalidInputError(f"{name} is {value!r:.40}; pass {wanted}.")


def make_inputs(
    task: TaskSpec,
    items: Sequence[Any],
    *,
    query: object = None,
    prompt_name: str | None = None,
    truncate: bool = False,
    max_document_tokens: int | None = None,
) -> Inputs:
    """Everything that can be checked without tokenizing or decoding is checked here."""
    checked_query = _text(query, "The query") if task.kind == "rerank" else None
    inputs = Inputs(
        list(items),
        list(range(len(items))),
        checked_query,
        _prompt(task, prompt_name),
        truncate or task.kind == "rerank",
        max_document_tokens,
    )
    for index, item in enumerate(items):
        if task.image:
            _check_image(item, inputs.name(index))
        elif task.kind == "classify" and _is_pair(item):
            inputs.items[index] = [_text(text, inputs.name(index)) for text in item]
        else:
            inputs.items[index] = _text(item, inputs.name(index))
    return inputs


def split(task: TaskSpec, inputs: Inputs, max_tokens: int, max_items: int) -> Iterator[tuple[Inputs, int]]:
    """The pieces, each with its estimated tokens. An image is a piece of its own.

    The longest texts come first, so that one which is too long fails the call before much work is done.
    """
    if task.text is None:
        costs = [max_tokens] * len(inputs.items)
    else:
        shared = len(inputs.prompt) + len(inputs.query or "")
        lengths = (len(item) if isinstance(item, str) else sum(map(len, item)) for item in inputs.items)
        costs = [(shared + length) // _CHARACTERS_PER_TOKEN + _SPECIAL_TOKENS for length in lengths]
    if len(costs) <= max_items and sum(costs) <= max_tokens:
        if costs:
            yield inputs, sum(costs)
        return
    chosen: list[int] = []
    tokens = 0
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        if chosen and (tokens + costs[index] > max_tokens or len(chosen) == max_items):
            yield _piece(inputs, chosen), tokens
            chosen, tokens = [], 0
        chosen.append(index)
        tokens += costs[index]
    yield _piece(inputs, chosen), tokens


def token_ids_error(name: str) -> InvalidInputError:
    return InvalidInputError(
        f"{name} holds token ids, which may come from another model's tokenizer; send the text itself. With"
        " LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False."
    )


def _piece(inputs: Inputs, indices: list[int]) -> Inputs:
    return msgspec.structs.replace(inputs, items=[inputs.items[i] for i in indices], positions=indices)


def _prompt(task: TaskSpec, name: str | None) -> str:
    prompts = task.text.prompts if task.text else {}
    if name is None:
        return prompts[task.text.default_prompt] if task.text and task.text.default_prompt else ""
    if name not in prompts:
        way = f"choose from {list(prompts)}" if prompts else "it has none, so leave prompt_name out"
        raise InvalidInputError(f"The model has no prompt {name!r:.60}; {way}.")
    return prompts[name]


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _text(item: object, name: str) -> str:
    if isinstance(item, int) or (isinstance(item, list) and item and isinstance(item[0], int)):
        raise token_ids_error(name)
    if not isinstance(item, str):
        raise InvalidInputError(f"{name} is {item!r:.40}, but the model takes text; pass a string.")
    if len(item) > MAX_TEXT_CHARACTERS:
        raise InvalidInputError(
            f"{name} has {len(item)} characters, and the limit is {MAX_TEXT_CHARACTERS}, even with truncate;"
            " cut it into shorter texts."
        )
    if item.startswith("data:image/") and ";base64," in item[:64]:
        raise InvalidInputError(f"{name} is an image, but the model takes text; use an image model.")
    _check_unicode(item, name)
    return str(item)


def _check_unicode(item: str, name: str) -> None:
    """A string that has no UTF-8 form could be neither sent to a worker nor stored in a job."""
    if item.isascii():
        return
    try:
        item.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"{name} has a lone surrogate at character {error.start}, which is not Unicode text; remove it."
        ) from None


def _check_image(item: object, name: str) -> None:
    if isinstance(item, str) and item[:5].lower() == "data:":
        _check_unicode(item, name)
    elif not isinstance(item, bytes | Path):
        raise InvalidInputError(
            f"{name} is {item!r:.40}, but the model takes images, and lowbit fetches no URL; send the file,"
            " or a URL of the form data:image/jpeg;base64,..."
        )
