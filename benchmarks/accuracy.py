"""Score lowbit beside ONNX Runtime's quantizers, and check error budgets, on samples new to all of them."""

import argparse
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import datasets, tables
from benchmarks.accuracy_compiling import BUNDLE, compile_budgets, read_record, recorded_engine
from benchmarks.accuracy_tasks import TASKS, Task
from benchmarks.datasets import Outputs
from benchmarks.peers import quantizers
from benchmarks.peers.engines import LOWBIT, ORT_FP32, ORT_INT8, Engine
from lowbit.bundle.reader import open_bundle
from lowbit.report.data import read_report

PAGE = tables.PAGE.with_name("accuracy.md")
BUDGETS = (0.1, 0.03, 0.01)
_FRESH_SAMPLES = 400
Row = dict[str, str]


def _engines(name: str, task: Task) -> list[Engine]:
    def ours(precision: str) -> list[Engine]:
        return [
            recorded_engine(precision, precision=precision),
            recorded_engine(f"{precision}, calibrated", task.calibration, precision=precision),
        ]

    if name == "resnet50":  # ONNX Runtime's int4 tool does not take convolutions.
        rounded = recorded_engine(
            "fp8, calibrated, fp8 activations", task.calibration, precision="fp8", activations="fp8"
        )
        return [quantizers.static_int8(task.calibration), *ours("fp8"), rounded]
    return [ORT_INT8, quantizers.INT4, ours("fp8")[0], *ours("int4")]


@dataclass(frozen=True)
class Bench:
    task: Task
    work: Path
    reuse_bundles: bool

    def folder(self, engine: Engine) -> Path:
        return engine.converted(self.task.source, self.work, self.reuse_bundles or not engine.is_lowbit)

    def digests(self, engine: Engine, folder: Path) -> Outputs:
        """They are kept beside the model that gave them."""
        saved = folder / f"digests-{len(self.task.scored)}.npz"
        if not saved.exists():
            with engine.load([folder], 1) as session:
                np.savez(saved, *(self.task.digest(feeds, session.run(feeds)) for feeds in self.task.scored))
        with np.load(saved) as arrays:
            return [arrays[name] for name in arrays]

    def score_rows(self, engines: list[Engine]) -> Iterator[Row]:
        references = self.digests(ORT_FP32, self.folder(ORT_FP32))
        for engine in (ORT_FP32, *engines):
            folder = self.folder(engine)
            scores = self.task.scores(self.digests(engine, folder), references)
            yield {"Engine": engine.name, "MB": _megabytes(folder), **scores, **_cost(folder)}

    def budget_rows(self, budgets: list[float], suffix: str = "") -> Iterator[Row]:
        source = self.task.source
        folders = {each: self.work / source.stem / f"lowbit-within-{each:g}{suffix}" for each in budgets}
        missing = {
            budget: folder
            for budget, folder in folders.items()
            if not (self.reuse_bundles and (folder / BUNDLE).exists())
        }
        if missing:
            for folder in missing.values():
                shutil.rmtree(folder, ignore_errors=True)
            compile_budgets(source, self.task.calibration, missing)
        for budget, folder in folders.items():
            report = read_report(open_bundle(folder / BUNDLE))
            formats = [layer.format for layer in report.layers if layer.operators]
            counts = Counter("fp8" if each.startswith("e") else each for each in formats)
            yield {
                "`--max-error`": f"{budget:g}",
                "Held back": f"{report.outputs[0].relative_error:.4f}",
                "Fresh": f"{self._fresh_error(folder):.4f}",
                "MB": _megabytes(folder),
                "int4/fp8/fp16/fp32": "/".join(str(counts[each]) for each in ("int4", "fp8", "fp16", "fp32")),
                **_cost(folder),
            }

    def _fresh_error(self, folder: Path) -> float:
        saved, error, energy = folder / f"error-{_FRESH_SAMPLES}.txt", 0.0, 0.0
        if saved.exists():
            return float(saved.read_text())
        with LOWBIT["int4"].load([folder], 1) as ours, ORT_FP32.load([self.folder(ORT_FP32)], 1) as fp32:
            for feeds in datasets.evenly_spaced(self.task.scored, _FRESH_SAMPLES):
                expected = fp32.run(feeds).astype(np.float64)
                error += np.square(ours.run(feeds) - expected).sum()
                energy += np.square(expected).sum()
        saved.write_text(str(np.sqrt(error / energy)))
        return float(np.sqrt(error / energy))


def _megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.glob('model.*')) / 1e6:.1f}"


def _cost(folder: Path) -> Row:
    record = read_record(folder)
    cost = record and f"{record['cpu_seconds']:.0f} s, {record['peak_bytes'] / 1e9:.1f} GB"
    return {"Compiling": cost or ""}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the folder that export_models.py filled")
    add("--data", type=Path, required=True, help="the folder of public data")
    add("--only", nargs="+", choices=TASKS, default=list(TASKS), help="the models to measure")
    add("--tables", nargs="+", choices=("scores", "budgets"), default=["scores", "budgets"])
    add("--engines", default="", metavar="TEXT", help="score only engines whose names hold this")
    add("--budgets", nargs="+", type=float, default=list(BUDGETS))
    add("--work", type=Path, default=Path("build/accuracy"), help="where converted models are kept")
    add(
        "--reuse-bundles", action="store_true", help="keep lowbit's earlier results too, as peers' always are"
    )
    add("--write", action="store_true", help=f"put the tables into docs/{PAGE.name}")
    return parser.parse_args()


def _tables(
    name: str, bench: Bench, arguments: argparse.Namespace
) -> Iterator[tuple[str, Iterator[Row], str]]:
    task = bench.task
    if "scores" in arguments.tables:
        engines = [each for each in _engines(name, task) if arguments.engines in each.name]
        yield "scores", bench.score_rows(engines), f"{task.data}. {tables.describe_machine()}."
    if "budgets" in arguments.tables:
        yield "budgets", bench.budget_rows(arguments.budgets), ""
        if name == "distilbert":  # It was trained on its calibration sentences, and errs less on those.
            halves = replace(task, calibration=task.scored[::2], scored=task.scored[1::2])
            yield "dev-budgets", replace(bench, task=halves).budget_rows(arguments.budgets, "-dev"), ""


def main() -> None:
    arguments = parse_arguments()
    for name in arguments.only:
        task = TASKS[name](arguments.models, arguments.data)
        bench = Bench(task, arguments.work, arguments.reuse_bundles)
        for kind, rows, caption in _tables(name, bench, arguments):
            done = []
            for row in rows:
                print(f"{task.title}:", *row.values(), sep="  ", flush=True)
                done.append(row)
            body = f"{tables.table(done)}\n\n{caption}".strip()
            print(f"\n{body}\n", flush=True)
            if arguments.write:
                tables.write_section(f"{kind}:{name}", body, PAGE)


if __name__ == "__main__":
    main()
