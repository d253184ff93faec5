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
from benchmarks.contenders import Engine, lowbit_engine
from benchmarks.datasets import Feeds
from lowbit.compiler.job import Job
from lowbit.compiler.options import parse_options
from lowbit.compiler.pipeline import run_job
from lowbit.compiler.stages import budget, finish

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
    lowbit.compile(source, folder / BUNDLE, calibration=calibration, **options)
    _write_record(folder)


def _compile_budgets(calibration: str, source: Path, folders: Mapping[float, Path]) -> None:
    tightest, *others = sorted(folders)
    job = Job(source, folders[tightest] / BUNDLE, parse_options(max_error=tightest), calibration=calibration)
    run_job(job)
    _write_record(folders[tightest])
    for each in others:
        job.options, job.output = replace(job.options, max_error=each), folders[each] / BUNDLE
        job.output.parent.mkdir(exist_ok=True)
        for stage in (budget.meet_budget, finish.verify, finish.write):
            stage(job)


def _write_record(folder: Path) -> None:
    # getrusage would count the parent's peak too.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    record = {"cpu_seconds": time.process_time(), "peak_bytes": 1024 * int(peak_kib)}
    (folder / _RECORD).write_text(json.dumps(record))
