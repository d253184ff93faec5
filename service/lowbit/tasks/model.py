"""A model with a task: prepares raw inputs, and runs the graph on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lowbit.bundle.manifest import Manifest, TensorSpec
from lowbit.bundle.reader import Bundle
from lowbit.bundle.task import TOKENIZER_MEMBER, TaskSpec
from lowbit.errors import InvalidInputError
from lowbit.tasks.inputs import Inputs
from lowbit.tasks.sequences import Batching, Run, Tensors, TokenSequence, as_feeds, run_sequences

if TYPE_CHECKING:
    from lowbit.tasks.text import TextEncoder


@dataclass(frozen=True)
class Task:
    """A task with its tokenizer. The libraries for text and images are imported only when first used."""

    spec: TaskSpec
    tokenizer_json: bytes = b""

    @staticmethod
    def of(bundle: Bundle) -> "Task | None":
        if (spec := bundle.manifest.task) is None:
            return None
        return Task(spec, bytes(bundle.member(TOKENIZER_MEMBER)) if spec.text else b"")

    @property
    def members(self) -> dict[str, list[memoryview]]:
        """What it adds to a bundle."""
        return {TOKENIZER_MEMBER: [memoryview(self.tokenizer_json)]} if self.spec.text else {}

    @cached_property
    def encoder(self) -> "TextEncoder":
        from lowbit.tasks.text import TextEncoder

        assert self.spec.text is not None
        return TextEncoder(self.spec.text, self.tokenizer_json)

    def feeds(self, graph_inputs: Sequence[TensorSpec], inputs: Inputs) -> list[Tensors]:
        """The graph's inputs for each item, as a batch of one."""
        if self.spec.image is None:
            return [as_feeds(graph_inputs, [sequence]) for sequence in self.encoder.encode(inputs)]
        from lowbit.tasks.images import pixel_values

        spec, recipe = graph_inputs[0], self.spec.image
        images = (pixel_values(recipe, item, inputs.name(i)) for i, item in enumerate(inputs.items))
        return [{spec.name: image[None].astype(spec.dtype, copy=False)} for image in images]


class TaskModel:
    """Answers pieces of calls. An answer has ``values``, the graph's rows, and ``tokens``, their total."""

    def __init__(self, task: Task, manifest: Manifest, batching: Batching | None) -> None:
        self._task, self._manifest, self._batching = task, manifest, batching
        self._encoder = task.encoder if task.spec.text else None

    def answer(self, run: Run, piece: Inputs) -> Tensors:
        (answer,) = self.answer_each(run, [piece])
        if isinstance(answer, InvalidInputError):
            raise answer
        return answer

    def answer_each(self, run: Run, pieces: Sequence[Inputs]) -> list[Tensors | InvalidInputError]:
        """Texts of all the pieces run together. A piece with a bad input fails alone."""
        answers: dict[int, Tensors | InvalidInputError] = {}
        encoded: dict[int, list[TokenSequence]] = {}
        for index, piece in enumerate(pieces):
            try:
                if self._encoder is None:
                    answers[index] = self._answer_images(run, piece)
                else:
                    encoded[index] = self._encoder.encode(piece)
            except InvalidInputError as error:
                # A copy. Its own frames hold the tokens or pixels, and ``answers``, which would make a cycle.
                answers[index] = InvalidInputError(str(error))
        if encoded:
            rows = run_sequences(
                run, self._manifest, self._batching, [s for each in encoded.values() for s in each]
            )
            for index, sequences in encoded.items():
                tokens = sum(len(sequence.ids) for sequence in sequences)
                answers[index] = {"values": rows[: len(sequences)], "tokens": np.array(tokens)}
                rows = rows[len(sequences) :]
        return [answers[index] for index in range(len(pieces))]

    def _answer_images(self, run: Run, piece: Inputs) -> Tensors:
        name = self._manifest.outputs[0].name
        rows = [run(feeds)[name] for feeds in self._task.feeds(self._manifest.inputs, piece)]
        return {"values": np.concatenate(rows), "tokens": np.array(0)}
