"""lowbit engines that compile in a process of their own, on one CPU, and record what that cost."""

import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import lowbit
from benchmarks.datasets import Feeds
from benchmarks.peers.engines import Engine, lowbit_engine
from lowbit.compiler.budget.integers import request_integers
from lowbit.compiler.budget.judge import Judge
from lowbit.compiler.budget.limits import meet_limits
from lowbit.compiler.budget.search import Search
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.frontend.source import load_source
from lowbit.compiler.options import Options
from lowbit.compiler.output import measure_and_write
from lowbit.compiler.passes import chosen_passes
from lowbit.compiler.passes.optimize import optimize
from lowbit.compiler.quantization.plan import calibrated, quantize
from lowbit.compiler.samples.reference import run_source
from lowbit.compiler.synthesis.trials import Hints, choose_trials
from lowbit.compiler.verification.limits import Limits

BUNDLE = "model.lowbit"
_RECORD = "compile.json"


def recorded_engine(name: str, samples: Sequence[Feeds] = (), **options: Any) -> Engine:
    def convert(source: Path, folder: Path) -> None:
        _in_a_process(_compile, samples, source, folder, options)

    return replace(lowbit_engine(name), convert=convert)


def compile_budgets(source: Path, samples: Sequence[Feeds], folders: Mapping[float, Path]) -> None:
    """The tightest is compiled in full and timed. The others reuse its calibration, which is the same."""
    _in_a_process(_compile_budgets, samples, source, folders)


def read_record(folder: Path) -> dict[str, Any] | None:
    """None where no compile was timed."""
    return json.loads((folder / _RECORD).read_text()) if (folder / _RECORD).exists() else None


def _in_a_process(work: Callable[..., None], samples: Sequence[Feeds], *arguments: object) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as calibration, ProcessPoolExecutor(1, context, _use_one_cpu) as process:
        for index, feeds in enumerate(samples):
            np.savez(Path(calibration, f"{index:05}.npz"), **feeds)
        process.submit(work, calibration if samples else None, *arguments).result()


def _use_one_cpu() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def _compile(calibration: str | None, source: Path, folder: Path, options: dict[str, Any]) -> None:
    lowbit.compile(source, folder / BUNDLE, **{"calibration": calibration, **options})
    _write_record(folder)


def _compile_budgets(calibration: str, source: Path, folders: Mapping[float, Path]) -> None:
    """The stages of ``lowbit.compile``, with the last two repeated for each budget."""

    def quiet(step: str, fraction: float) -> None:
        pass

    options = Options(max_error=min(folders))
    model = prepare(load_source(source), options.input_shape, options.variable)
    reference = run_source(model, calibration, has_budget=True)
    trials = choose_trials(model, reference, Hints())
    model = optimize(model, reference, chosen_passes(options), quiet)
    narrowest = calibrated(model, trials, quantize(model, trials, options, {}, quiet), options, quiet)
    judge = Judge(model, trials, options)
    search = Search(judge, judge.measure(narrowest), quiet)
    for budget, folder in sorted(folders.items()):
        folder.mkdir(parents=True, exist_ok=True)
        asked = replace(options, max_error=budget)
        plan = request_integers(replace(judge, options=asked), meet_limits(search, Limits(budget)))
        measure_and_write(folder / BUNDLE, model, reference, trials, plan, asked, quiet)
        if budget == options.max_error:
            _write_record(folder)


def _write_record(folder: Path) -> None:
    # getrusage would count the parent's peak too.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    record = {"cpu_seconds": time.process_time(), "peak_bytes": 1024 * int(peak_kib)}
    (folder / _RECORD).write_text(json.dumps(record))
