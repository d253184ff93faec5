"""Answers the pieces of task calls inside a worker, where tokenizing and decoding stall nobody else."""

import logging
from collections.abc import Callable, Sequence

from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.tasks.inputs import Inputs
from lowbit.tasks.model import TaskModel
from lowbit.workers.messages import Failure, Outcome, OutOfMemory

_log = logging.getLogger(__name__)


class _RunFailedError(Exception):
    def __init__(self, failure: Failure | OutOfMemory) -> None:
        self.failure = failure


def answer_pieces(
    model: TaskModel, run: Callable[[Tensors], Outcome], pieces: Sequence[Inputs]
) -> list[Outcome]:
    """If the joined run fails, each piece runs alone, so that only the bad ones fail."""

    def outputs(feeds: Tensors) -> Tensors:
        outcome = run(feeds)
        if isinstance(outcome, dict):
            return outcome
        raise _RunFailedError(outcome)

    try:
        answers = model.answer_each(outputs, pieces)
    except Exception as error:
        if len(pieces) > 1:
            return [answer_pieces(model, run, [piece])[0] for piece in pieces]
        return [_failure(error)]
    return [_failure(each) if isinstance(each, Exception) else each for each in answers]


def _failure(error: Exception) -> Failure | OutOfMemory:
    if isinstance(error, _RunFailedError):
        return error.failure
    if isinstance(error, InvalidInputError):
        return Failure(str(error), bad_input=True)
    if isinstance(error, MemoryError):
        return OutOfMemory()
    _log.error("A task failed", exc_info=error)
    return Failure(f"{type(error).__name__}: {error}")
