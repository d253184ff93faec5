"""Workers that are forked from one process."""

import numpy as np
import psutil
import pytest
from onnx import parser

from support import bundles
from support.server import Server, is_gone, wait_for

NAMES = ["a", "b", "c", "d"]


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        noise (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }""")
    with Server(folder, *(bundles.of(folder / f"{name}.lowbit", model) for name in NAMES)) as server:
        yield server


def noise(server, name):
    return tuple(server.infer(name, {"x": np.zeros(4, np.float32)})["y"])


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_an_idle_worker_has_little_memory_and_no_other_workers_sockets(several):
    assert len(several.workers()) == len(NAMES)
    assert max(worker.memory_full_info().uss for worker in several.workers()) < 7e6
    assert len({worker.num_fds() for worker in several.workers()}) == 1


def test_workers_draw_different_random_numbers(several):
    assert len({noise(several, name) for name in NAMES}) == len(NAMES)


def test_the_log_says_how_a_worker_died(several):
    worker = several.workers()[0]
    worker.kill()
    wait_for(lambda: f"Worker {worker.pid} died of signal 9" in several.log_path.read_text())
    wait_for(lambda: several.metric("lowbit_workers") == len(NAMES))


def test_workers_outlive_the_fork_server_and_a_new_one_replaces_them(several):
    workers = several.workers()
    workers[0].parent().kill()
    assert all(len(noise(several, name)) == 4 for name in NAMES)
    assert not any(map(is_gone, workers))
    for worker in workers:
        worker.kill()
    assert all(len(noise(several, name)) == 4 for name in NAMES)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_hundred_idle_models_take_under_700_mb(tmp_path):
    models = [bundles.scale(tmp_path / f"m{factor}.lowbit", factor) for factor in range(100)]
    with Server(tmp_path, *models) as server:
        for factor in range(100):
            assert server.infer(f"m{factor}", {"x": np.ones((1, 3), np.float32)})["y"][0, 0] == factor
        first = psutil.Process(server.process.pid)
        assert sum(each.memory_full_info().pss for each in (first, *first.children(recursive=True))) < 700e6
