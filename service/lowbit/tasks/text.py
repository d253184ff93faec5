"""Turns texts and pairs of texts into token sequences, within the model's limit."""

from typing import Any, NamedTuple

import tokenizers

from lowbit.bundle.task import TextRecipe
from lowbit.errors import InvalidInputError, ModelError
from lowbit.tasks.inputs import Inputs
from lowbit.tasks.sequences import TokenSequence


class _Template(NamedTuple):
    """The special tokens before, between and after the texts, with their types and those of the texts."""

    specials: list[list[int]]
    special_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))

    def fill(self, *texts: list[int]) -> tuple[list[int], list[int]]:
        ids, types = list(self.specials[0]), list(self.special_types[0])
        for index, text in enumerate(texts):
            ids += text + self.specials[index + 1]
            types += [self.text_types[index]] * len(text) + self.special_types[index + 1]
        return ids, types


class TextEncoder:
    """A ``tokenizer.json`` that neither pads nor truncates. Threads may share one.

    Special tokens are added here, so that a text is tokenized once to be both counted and cut, and a query
    once for all its documents.
    """

    def __init__(self, recipe: TextRecipe, tokenizer_json: bytes) -> None:
        self._recipe = recipe
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(tokenizer_json.decode())
            # Version 1 has this step. transformers, which may share the environment, needs an earlier one.
            self._is_compiled = hasattr(tokenizer, "compile")
            self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
            self._single, self._pair = self._find_template("a"), self._find_template("a", "b")
        except Exception as error:  # Before version 1, tokenizers raises Exception itself.
            raise ModelError(f"The tokenizer cannot be used ({error}); save it again.") from error
        if recipe.max_tokens <= self._pair.size + 1:
            raise ModelError(f"The model's limit of {recipe.max_tokens} tokens leaves no room for text.")

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, inputs: Inputs) -> list[TokenSequence]:
        """Raises InvalidInputError for a text past the limit, unless the inputs allow truncation."""
        prompt, skipped = inputs.prompt, 0
        if prompt:
            skipped = len(self._single.specials[0]) + len(self._ids(prompt))
        query = None if inputs.query is None else self._ids(prompt + inputs.query)
        sequences = []
        for index, item in enumerate(inputs.items):
            if query is not None:
                texts = [query, self._ids(item)[: inputs.max_document_tokens]]
            elif isinstance(item, str):
                texts = [self._ids(prompt + item)]
            else:
                texts = [self._ids(prompt + item[0]), self._ids(item[1])]
            template = self._single if len(texts) == 1 else self._pair
            count, limit = template.size + sum(map(len, texts)), self._recipe.max_tokens
            if count > limit and not inputs.truncate:
                raise InvalidInputError(
                    f"{inputs.name(index)} has {count} tokens, and the model's limit is {limit}; shorten it,"
                    " or keep only its start by setting truncate to true in the request or --truncate on the"
                    " server."
                )
            if not count:
                raise InvalidInputError(f"{inputs.name(index)} has no tokens; this model needs some text.")
            if count > limit:
                texts = self._cut(texts, limit - template.size)
            ids, types = template.fill(*texts)
            sequences.append(
                TokenSequence(ids, types if self._recipe.token_types else [0] * len(ids), skipped)
            )
        return sequences

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def _cut(self, texts: list[list[int]], room: int) -> list[list[int]]:
        """Of a pair, the longer text is cut first. It keeps the odd token if both must be cut."""
        lengths = [room]
        if len(texts) == 2:
            shorter = min(*map(len, texts), room // 2)
            lengths = [shorter, room - shorter][:: -1 if len(texts[0]) > len(texts[1]) else 1]
        from_left = self._recipe.truncation_side == "left"
        return [ids[len(ids) - n :] if from_left else ids[:n] for ids, n in zip(texts, lengths, strict=True)]

    def _find_template(self, *probes: str) -> _Template:
        """Finds where the tokenizer puts special tokens, by encoding texts with and without them."""
        whole = self._tokenizer.encode(*([probes] if self._is_compiled and len(probes) > 1 else probes))
        ids, types = whole.ids, whole.type_ids
        template, end = _Template([], [], []), 0
        for text in map(self._ids, probes):
            start = next(at for at in range(end, len(ids)) if ids[at : at + len(text)] == text)
            template.specials.append(ids[end:start])
            template.special_types.append(types[end:start])
            template.text_types.append(types[start])
            end = start + len(text)
        template.specials.append(ids[end:])
        template.special_types.append(types[end:])
        return template
