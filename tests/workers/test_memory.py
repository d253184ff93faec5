"""Requests that need much memory, with default settings, on a server that believes it has 1 GiB."""

import asyncio
import contextlib
import sqlite3
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
from onnx import numpy_helper, parser
from PIL import Image

import lowbit
from lowbit.serving.scheduling.batcher import Request
from lowbit.serving.scheduling.memory_budget import MemoryBudget
from lowbit.serving.scheduling.oversized import OversizedRun
from lowbit.workers.executor import Executor
from lowbit.workers.messages import Batch, Load, OutOfMemory, Step
from lowbit.workers.tasks import answer_pieces
from support import bundles
from support.repositories import ImageModel, image_file, random_pixels
from support.server import Server, binary_request, form, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limits")

MIB = 1 << 20
WIDTH = 1 << 18
IN_ONE_GIB = """
import runpy, sys
from lowbit.runtime import quota
quota.memory_quota = lambda: quota.Memory(1 << 30, 1 << 30)
del sys.argv[:3]
runpy.run_module("lowbit", run_name="__main__")
"""
TOTAL = {"outputs": [{"name": "total"}]}


def wide(path):
    """Each row takes 1 MiB while it runs. top = x + offset + WIDTH - 1, and all has every step towards it."""
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
    wide (float[n, 1] x, float[1] offset) => (float[n, 1] top, float[n, {WIDTH}] all) {{
        axes = Constant<value_ints = [1]>()
        shifted = Add(x, offset)
        all = Add(shifted, steps)
        top = ReduceMax(all, axes)
    }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(WIDTH, dtype=np.float32), "steps"))
    return bundles._write(path, model, batchable=True, variables={"offset": np.zeros(1, np.float32)})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    lowbit.compile(ImageModel(folder / "source").folder, pets := folder / "pets.lowbit", precision="fp32")
    models = wide(folder / "wide.lowbit"), bundles.ones(folder / "ones.lowbit"), pets
    with Server(folder, *models, "--workers", 1, wrapper=(sys.executable, "-c", IN_ONE_GIB)) as server:
        workers = set(server.workers())
        yield server
        assert set(server.workers()) == workers


def resident_mib(server):
    return max(worker.memory_full_info().uss for worker in server.workers()) / MIB


def begin_rows(server, rows, output="top"):
    x = np.arange(rows, dtype=np.float32)[:, None]
    return server.begin(
        "POST", "/v2/models/wide/infer", *binary_request({"x": x}, outputs=[{"name": output}])
    )


def wait_for_pieces(server, before):
    wait_for(lambda: server.stats("wide")["execution_count"] > before + 2)


def test_a_batch_that_is_larger_than_memory_runs_in_pieces(small):
    np.testing.assert_array_equal(
        small.finish(begin_rows(small, 1100))["top"][:, 0], np.arange(1100) + WIDTH - 1
    )


def test_others_are_answered_between_the_pieces_and_a_hang_up_ends_them(small):
    before = small.stats("wide")["execution_count"]
    endless = begin_rows(small, 1_000_000)
    wait_for_pieces(small, before)
    assert small.finish(begin_rows(small, 1))["top"] == WIDTH - 1
    endless.close()
    wait_for(lambda: small.metric("lowbit_requests_in_progress") == 0)
    wait_for(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in small.workers()))


def test_all_pieces_see_the_same_variables(small):
    before = small.stats("wide")["execution_count"]
    connection = begin_rows(small, 1000)
    wait_for_pieces(small, before)
    small.write("wide", "offset", {"offset": np.float32([7])}).ok()
    offsets = small.finish(connection)["top"][:, 0] - np.arange(1000) - (WIDTH - 1)
    small.call("DELETE", "/v2/models/wide/variables/offset").ok()
    assert set(offsets) in ({0}, {7})


def test_an_output_that_will_be_too_large_is_refused_after_one_row(small):
    before = small.stats("wide")["execution_count"]
    small.finish(begin_rows(small, 5000, "all")).expect(400, "inference_failed", f"'all' takes {5000 * MIB}")
    assert small.stats("wide")["execution_count"] == before + 2


def test_a_run_may_take_up_to_half_of_memory_and_gives_it_back(small):
    assert small.infer("ones", {"size": [400 * MIB // 4]}, **TOTAL)["total"] == 1
    assert resident_mib(small) < 30
    answer = small.infer("ones", {"size": [600 * MIB // 4]}, **TOTAL)
    answer.expect(400, "inference_failed", "size [1]", "537 MB", "--max-worker-memory-bytes")
    assert small.infer("ones", {"size": [2]})["y"].tolist() == [1, 1]


def test_decoding_an_image_is_bounded_as_a_run_is(small):
    def classify(file):
        return small.call("POST", "/v1/classify", *form(file=file))

    def transparent(side):  # a few kB, and 13 bytes for each pixel while it is decoded
        return image_file(Image.new("P", (side, side)), transparency=0)

    white = classify(image_file(Image.new("RGB", (8, 8), "white"))).ok()
    classify(transparent(8000)).expect(400, "invalid_input", "out of memory", "537 MB")
    assert classify(transparent(4500)).ok() == white
    classify(image_file(random_pixels(0))[:150]).expect(400, "invalid_input", "cut short")
    wait_for(lambda: resident_mib(small) < 30)


def test_an_idle_worker_gives_back_what_it_kept(small):
    wait_for(lambda: resident_mib(small) < 30)
    assert small.infer("ones", {"size": [50 * MIB // 4]}, **TOTAL)["total"] == 1
    wait_for(lambda: resident_mib(small) < 30)


def test_large_replies_that_are_unread_refuse_further_ones_but_no_small_one(small):
    def begin():
        return small.begin_infer("ones", {"size": [80 * MIB // 4]}, parameters={"binary_data_output": True})

    unread = begin()
    reply = unread.getresponse()
    small.finish(begin()).expect(429, "queue_full", "large")
    assert small.infer("ones", {"size": [1]})["total"] == 1
    assert len(reply.read()) > 80 * MIB
    unread.close()
    assert small.finish(begin()).status == 200


@pytest.fixture
def one_cpu(tmp_path):
    """An ordinary run may take 256 MiB here, however many CPUs the machine has."""
    program = IN_ONE_GIB.replace("del sys", "quota.cpu_quota = lambda: 1\ndel sys")
    model = bundles.ones(tmp_path / "ones.lowbit")
    with Server(tmp_path, model, "--workers", 1, wrapper=(sys.executable, "-c", program)) as server:
        yield server


def test_jobs_wait_while_results_are_unstored_and_a_fetched_one_is_a_large_reply(one_cpu):
    def runs():
        return one_cpu.metric("lowbit_batch_size_count", model="ones")

    before, workers = runs(), one_cpu.workers()
    for worker in workers:
        worker.suspend()
    try:
        binary = {"parameters": {"binary_data_output": True}}
        jobs = [one_cpu.submit("ones", {"size": [size]}, **binary).ok(202) for size in (66 * MIB // 4, 1)]
        wait_for(lambda: one_cpu.job(jobs[1])["state"] == "running")
        database = sqlite3.connect(one_cpu.data_dir / "jobs.sqlite", timeout=30)
        database.execute("BEGIN IMMEDIATE")  # like a slow disk
    finally:
        for worker in workers:
            worker.resume()
    with contextlib.closing(database):
        wait_for(lambda: runs() > before)
        assert one_cpu.infer("ones", {"size": [1]})["total"] == 1
        assert runs() == before + 2
        assert one_cpu.metric("lowbit_queued_requests", model="ones") == 1
    assert one_cpu.result(jobs[1], "?binary=false")["total"] == 1

    route = f"/v2/jobs/{jobs[0]['id']}/result"
    with contextlib.closing(one_cpu.begin("GET", route)) as unread:
        reply = unread.getresponse()
        one_cpu.get(route).expect(429, "queue_full", "large")
        assert len(reply.read()) > 66 * MIB
    wait_for(lambda: one_cpu.get(route).status == 200)


def test_the_outputs_of_a_batch_that_runs_apart_stay_within_its_memory(tmp_path):
    memory = mock.Mock(measure=lambda: 0)
    executor = Executor(Load(str(wide(tmp_path / "wide.lowbit")), 1, 1 << 30, None), memory)
    members = [{"x": np.full((rows, 1), rows, np.float32)} for rows in (1, 2, 1, 2)]
    memory.allow.side_effect = [MemoryError, None, None]  # the joined run does not fit
    first, second, *rest = executor.run(Batch(members, ("all",)), Step([], run_bytes=4 * MIB)).members
    assert (first["all"][0, 0], second["all"][1, 0]) == (1, 2)
    assert rest == [OutOfMemory(), OutOfMemory(divisible=True)]


def test_a_json_reply_that_is_too_large_to_keep_is_encoded_as_it_is_sent(small):
    expected = np.arange(5)[:, None] + np.arange(WIDTH)
    np.testing.assert_array_equal(small.finish(begin_rows(small, 5, "all"))["all"], expected)


@pytest.mark.slow
def test_a_compile_may_take_half_of_memory(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(  # which the compiler's process runs too
        "from lowbit.runtime import quota\nquota.memory_quota = lambda: quota.Memory(256 << 20, 256 << 20)"
    )
    small, large = (
        bundles.adding(np.ones((rows, 3), np.float32)).SerializeToString() for rows in (1, 8 << 20)
    )
    with Server(tmp_path, env={"PYTHONPATH": str(tmp_path)}) as server:
        job = server.compile("large", model=large).ok(202)
        server.result(job).expect(400, "invalid_model", "--max-compile-memory-bytes")
        assert server.result(server.compile("small", model=small).ok(202)).ok()["model_version"] == "1"


def test_a_piece_of_a_task_that_does_not_fit_is_run_again_as_a_large_run():
    model = mock.Mock(answer_each=lambda run, pieces: [run({}) for _ in pieces])
    piece, answer, budget = mock.Mock(), {"values": np.ones(1)}, MemoryBudget(1000)

    def submit(attempt):
        assert attempt.piece is piece
        attempt.reply.set_result(answer if attempt.large_bytes == 1000 else {})

    async def main():
        request = Request({}, (), asyncio.Future(), 0, 60, piece=piece)
        return await OversizedRun(
            request, mock.Mock(submit=submit, is_running=lambda _: False), budget
        ).whole()

    assert answer_pieces(model, lambda _: OutOfMemory(500), [piece]) == [OutOfMemory(500)]
    assert asyncio.run(main()) is answer
