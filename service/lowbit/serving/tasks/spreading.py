"""Spreads one call over a model's workers, in pieces of about one batch."""

import asyncio
from collections.abc import Mapping

from lowbit.bundle.task import TaskSpec
from lowbit.errors import InferenceError, InvalidInputError, LowbitError
from lowbit.runtime.batching import Batching, Tensors
from lowbit.serving.inference import Inference
from lowbit.serving.scheduling.batcher import Request
from lowbit.tasks.answers import Rows
from lowbit.tasks.inputs import Inputs, split

_PIECE_ITEMS = 32


class Spread:
    """A call in progress. Its ``result`` fails with the first piece that does, and can be cancelled.

    It queues only one more piece than there are workers. That keeps them all busy, while a request that
    arrives later waits behind those few pieces, and not behind the whole call. All pieces see the same
    variables: if one is written meanwhile, the call starts again.
    """

    def __init__(self, inference: Inference, task: TaskSpec, inputs: Inputs) -> None:
        self.result: asyncio.Future[Rows] = asyncio.Future()
        self._inference = inference
        self._task = task
        self._inputs = inputs
        self._queued: dict[asyncio.Future[Tensors], tuple[Inputs, Request]] = {}
        self._begin()
        self.result.add_done_callback(self._drop_queued)
        self._advance()

    def _begin(self) -> None:
        model, task, inputs = self._inference.model, self._task, self._inputs
        self._variables: Mapping[str, str] | None = None
        self._rows = Rows(task, len(inputs.items))
        max_tokens = (model.batching or Batching).max_tokens
        self._pieces = split(
            task, inputs, max_tokens, model.max_batch_size if model.batching else _PIECE_ITEMS
        )

    def _advance(self, reply: asyncio.Future[Tensors] | None = None) -> None:
        """Takes in a piece's reply, and queues further pieces."""
        if self.result.done() or not (reply is None or reply in self._queued):
            return
        try:
            if reply is not None:
                self._take(reply)
            room = max(1, len(self._inference.model.pool.ready)) + 1
            while len(self._queued) < room and (following := next(self._pieces, None)):
                request = self._inference.run_piece(*following)
                self._queued[request.reply] = following[0], request
                request.reply.add_done_callback(self._advance)
        except Exception as error:  # Raised in a callback, it would leave the caller waiting for ever.
            self.result.set_exception(error)
        else:
            if not self._queued:
                self.result.set_result(self._rows)

    def _take(self, reply: asyncio.Future[Tensors]) -> None:
        piece, request = self._queued.pop(reply)
        self._rows.add(piece, _answer(reply))
        if self._variables in (None, request.variables):
            self._variables = request.variables
        else:
            self._drop_queued()
            self._inference.forget_pieces()
            self._begin()

    def _drop_queued(self, _: object = None) -> None:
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
