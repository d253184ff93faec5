"""lowbit engines that compile in a process of their own, on one CPU, and record what that cost."""

import json
import multiprocessing
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import lowbit
from benchmarks.contenders import Engine, lowbit_engine
from benchmarks.datasets import Feeds

_RECORD = "compile.json"


def recorded_engine(name: str, samples: Sequence[Feeds] = (), **options: Any) -> Engine:
    def convert(source: Path, folder: Path) -> None:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        context = multiprocessing.get_context("spawn")
        with TemporaryDirectory() as calibration, ProcessPoolExecutor(1, context) as process:
            for index, feeds in enumerate(samples):
                np.savez(Path(calibration, f"{index:05}.npz"), **feeds)
            keywords = {**options, "calibration": calibration if samples else None}
            record = process.submit(_compile, source, folder / "model.lowbit", keywords).result()
        (folder / _RECORD).write_text(json.dumps(record))

    return replace(lowbit_engine(name), convert=convert)


def _compile(source: Path, bundle: Path, options: dict[str, Any]) -> dict[str, Any]:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    report = lowbit.compile(source, bundle, **options)
    # getrusage would count the parent's peak too.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "cpu_seconds": time.process_time(),
        "peak_bytes": 1024 * int(peak_kib),
        "held_back_error": report.outputs[0].relative_error,
        "formats": [layer.format for layer in report.layers if layer.operators],
    }


def read_record(folder: Path) -> dict[str, Any] | None:
    """None for a peer's folder."""
    return json.loads((folder / _RECORD).read_text()) if (folder / _RECORD).exists() else None
