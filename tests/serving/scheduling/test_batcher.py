from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from lowbit.bundle.manifest import TensorSpec
from lowbit.runtime.batching import RowBatching
from lowbit.serving.scheduling.batcher import (
    BACKGROUND_TURN_EVERY,
    OVERTAKES_FOR_A_LATE_ANSWER,
    Batcher,
    Request,
)

ROWS = RowBatching(SimpleNamespace(inputs=()))


def add(batcher, rows=1, width=3, background=False, feeds=None, outputs=("y",)):
    request = Request(feeds or {"x": np.zeros((rows, width))}, outputs, Future(), 0.0, 1.0, background)
    batcher.add(request)
    return request


def test_the_oldest_request_goes_first_with_those_of_its_shape():
    batcher = Batcher(ROWS, max_batch_rows=4, batches_per_step=2)
    a, b, c, d, e = (add(batcher, *size) for size in [(1, 3), (1, 5), (3, 3), (9, 3), (1, 5)])
    assert batcher.take_step(99) == [[a, c], [b, e]]
    assert batcher.take_step(99) == [[d]]
    assert batcher.take_step(99) == []


@pytest.mark.parametrize(
    ("stated", "sent", "sizes"),
    [
        ([("n", "tokens")], [(1, 16)], [7]),
        ([("n", "tokens")], [(1, 80)], [3, 3, 1]),
        ([("n", None), ("n",)], [(2, 64), (2,)], [2, 2, 2, 1]),
        ([("n", 3, "height", "width")], [(1, 3, 20, 20)], [1] * 7),
        ([("n", 4096)], [(1, 4096)], [7]),
        ([None], [(1, 4096)], [7]),
        ([("n", "tokens"), ("n", "past", 8)], [(1, 1), (1, 500, 8)], [7]),
    ],
)
def test_long_rows_make_small_batches(stated, sent, sizes):
    specs = [TensorSpec(str(index), "float32", shape) for index, shape in enumerate(stated)]
    feeds = {str(index): np.zeros(shape) for index, shape in enumerate(sent)}
    batcher = Batcher(RowBatching(SimpleNamespace(inputs=specs)), max_batch_rows=32, batches_per_step=8)
    for _ in range(7):
        add(batcher, feeds=feeds)
    assert [len(batch) for batch in batcher.take_step(99)] == sizes


def test_a_worker_takes_only_its_share_and_nothing_abandoned():
    batcher = Batcher(ROWS, max_batch_rows=32, batches_per_step=4)
    a, b, c, d = (add(batcher) for _ in range(4))
    a.reply.cancel()
    assert [request for batch in batcher.take_step(2) for request in batch] == [b, c]
    assert list(batcher) == [d]


def test_a_retry_goes_first_and_alone():
    batcher = Batcher(ROWS, max_batch_rows=32, batches_per_step=4)
    a, b = add(batcher), add(batcher)
    batcher.take_step(99)
    c = add(batcher)
    batcher.retry(a)
    batcher.retry(b)
    assert [batcher.take_step(99) for _ in range(3)] == [[[a]], [[b]], [[c]]]


def test_background_requests_yield_but_do_not_starve():
    batcher = Batcher(ROWS, max_batch_rows=1, batches_per_step=1)
    for background in (True, False):
        for _ in range(40):
            add(batcher, background=background)
    turns = [batcher.take_step(99)[0][0].background for _ in range(2 * BACKGROUND_TURN_EVERY)]
    assert turns == 2 * ([False] * (BACKGROUND_TURN_EVERY - 1) + [True])


def test_after_a_late_answer_the_newest_go_first_but_the_oldest_do_not_starve():
    batcher = Batcher(ROWS, max_batch_rows=1, batches_per_step=1)
    requests = [add(batcher) for _ in range(40)]
    for expected in (requests[0], *requests[::-1][:OVERTAKES_FOR_A_LATE_ANSWER], requests[1]):
        assert batcher.take_step(99) == [[expected]]
        batcher.note_late_answer(expected, runs_waited=100)


@pytest.mark.parametrize(("runs_waited", "batches"), [(0, 1), (15, 1), (16, 2), (1000, 4)])
def test_overtakers_share_a_step_only_when_runs_are_short_beside_the_wait(runs_waited, batches):
    batcher = Batcher(ROWS, max_batch_rows=1, batches_per_step=4)
    requests = [add(batcher) for _ in range(10)]
    [[late]] = batcher.take_step(1)
    batcher.note_late_answer(late, runs_waited)
    assert batcher.take_step(99) == [[request] for request in requests[::-1][:batches]]


def test_requests_for_different_outputs_or_without_a_strategy_run_apart():
    batcher = Batcher(ROWS, max_batch_rows=32, batches_per_step=4)
    a, b, c = (add(batcher, outputs=(name,)) for name in "yzy")
    assert batcher.take_step(99) == [[a, c], [b]]
    batcher = Batcher(None, max_batch_rows=32, batches_per_step=4)
    a, b = add(batcher), add(batcher)
    assert batcher.take_step(99) == [[a], [b]]


def test_a_strategy_with_one_key_mixes_lengths_up_to_its_own_token_limit():
    class AnyLength(RowBatching):
        max_tokens = 10

        def key(self, feeds):
            return "all"

    manifest = SimpleNamespace(inputs=[TensorSpec("x", "int64", ("n", "tokens"))])
    batcher = Batcher(AnyLength(manifest), 32, batches_per_step=4)
    a, b, c, d = (add(batcher, width=width) for width in (3, 7, 2, 5))
    assert batcher.take_step(99) == [[a, b], [c, d]]


@pytest.mark.parametrize("rows", [1, 4, 32])
def test_a_request_is_overtaken_only_up_to_the_limit_however_long_the_flood(rows):
    batcher = Batcher(ROWS, max_batch_rows=rows, batches_per_step=4, max_overtakes=50)
    patient = add(batcher)
    for _ in range(100):
        batcher.note_late_answer(Request({}, (), Future(), 0, 1), runs_waited=100)
    served = []
    for _ in range(100):
        for _ in range(40):
            add(batcher)
        served += [request for batch in batcher.take_step(20) for request in batch]
    assert served.index(patient) == 50
