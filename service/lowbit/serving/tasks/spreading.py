"""Spreads one call over a model's workers, in pieces of about one batch."""

import asyncio

from lowbit.bundle.task import TaskSpec
from lowbit.errors import InferenceError, InvalidInputError, LowbitError
from lowbit.runtime.batching import Batching, Tensors
from lowbit.serving.inference import Inference
from lowbit.tasks.answers import Rows
from lowbit.tasks.inputs import Inputs, split

_PIECE_ITEMS = 32


class Spread:
    """A call in progress. Its ``result`` fails with the first piece that does, and can be cancelled.

    It queues only one more piece than there are workers. That keeps them all busy, while a request that
    arrives later waits behind those few pieces, and not behind the whole call.
    """

    def __init__(self, inference: Inference, task: TaskSpec, inputs: Inputs) -> None:
        model = inference.model
        self.result: asyncio.Future[Rows] = asyncio.Future()
        self._inference = inference
        self._rows = Rows(task, len(inputs.items))
        max_tokens = (model.batching or Batching).max_tokens
        self._pieces = split(
            task, inputs, max_tokens, model.max_batch_size if model.batching else _PIECE_ITEMS
        )
        self._queued: dict[asyncio.Future[Tensors], Inputs] = {}
        self.result.add_done_callback(self._drop_queued)
        self._advance()

    def _advance(self, reply: asyncio.Future[Tensors] | None = None) -> None:
        """Takes in a piece's reply, and queues further pieces."""
        if self.result.done():
            return
        try:
            if reply is not None:
                self._rows.add(self._queued.pop(reply), _answer(reply))
            room = max(1, len(self._inference.model.pool.ready)) + 1
            while len(self._queued) < room and (following := next(self._pieces, None)):
                queued = self._inference.run_piece(*following)
                self._queued[queued] = following[0]
                queued.add_done_callback(self._advance)
        except Exception as error:  # Raised in a callback, it would leave the caller waiting for ever.
            self.result.set_exception(error)
        else:
            if not self._queued:
                self.result.set_result(self._rows)

    def _drop_queued(self, _: object) -> None:
        for reply in self._queued:
            if not reply.cancel():
                reply.exception()  # It is done, and asyncio would log an error that nobody has read.
        self._queued.clear()


def _answer(reply: asyncio.Future[Tensors]) -> Tensors:
    """A worker reports any bad input as a failed inference. Here a text or an image is at fault."""
    error = reply.exception()
    if isinstance(error, LowbitError) and error.code == InferenceError.code:
        raise InvalidInputError(str(error))
    return reply.result()
