"""Score lowbit's defaults, its calibration beside ONNX Runtime's quantizers, and its budgets."""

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
from lowbit.compiler.verification.comparison import compare
from lowbit.report.data import Report, read_report

PAGE = tables.PAGE.with_name("accuracy.md")
BUDGETS = (0.1, 0.03, 0.01)
_TABLES = ("defaults", "scores", "budgets")
_FRESH_SAMPLES = 400
Row = dict[str, str]


def _engines(task: Task) -> list[Engine]:
    """ONNX Runtime's int4 tool does not take convolutions, and its static int8 is the one for images."""
    peers = [quantizers.static_int8(task.calibration)] if task.unseen else [ORT_INT8, quantizers.INT4]
    return [
        *peers,
        recorded_engine("int4, plain rounding", precision="int4", calibration="none"),
        *(recorded_engine(f"{x}, calibrated", task.calibration, precision=x) for x in ("int8", "int4")),
    ]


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

    def default_rows(self, engines: list[Engine]) -> Iterator[Row]:
        references = self.digests(ORT_FP32, self.folder(ORT_FP32))
        for engine in engines:
            folder = self.folder(engine)
            report, digests = read_report(open_bundle(folder / BUNDLE)), self.digests(engine, folder)
            heading, score = next(iter(self.task.scores(digests, references).items()))
            yield {
                "`--precision`": report.precision,
                "Layers": _layer_counts(report),
                "Size": f"{report.bundle_bytes / report.source_bytes:.1%}",
                "Reported error": f"{report.outputs[0].relative_error:.3f}",
                "Real error": f"{self._fresh_error(folder, report):.3f}",
                heading: score,
                **_cost(folder),
            }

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
            yield {
                "`--max-error`": f"{budget:g}",
                "Reported error": f"{report.outputs[0].relative_error:.4f}",
                "Real error": f"{self._fresh_error(folder, report):.4f}",
                "MB": _megabytes(folder),
                "Layers": _layer_counts(report),
                **_cost(folder),
            }

    def _fresh_error(self, folder: Path, report: Report) -> float:
        """The relative error as the report takes it, on the scored samples."""
        saved, name = folder / f"error-{len(self.task.scored)}.txt", report.outputs[0].name
        if not saved.exists():
            engines = ((ORT_FP32, self.folder(ORT_FP32)), (LOWBIT["int4"], folder))
            expected, actual = (({name: y} for y in self._outputs(*each)) for each in engines)
            saved.write_text(str(compare(expected, actual)[0].relative_error))
        return float(saved.read_text())

    def _outputs(self, engine: Engine, folder: Path) -> Iterator[np.ndarray]:
        """Outputs that are too large to keep are computed again, for some of the samples."""
        if self.task.digest is Task.digest:
            yield from self.digests(engine, folder)
            return
        with engine.load([folder], 1) as session:
            yield from map(session.run, datasets.evenly_spaced(self.task.scored, _FRESH_SAMPLES))


def _layer_counts(report: Report) -> str:
    counts = Counter("fp8" if x.format.startswith("e") else x.format for x in report.layers if x.operators)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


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
    add("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    add("--engines", nargs="+", default=[""], metavar="TEXT", help="score only engines whose names hold one")
    add("--budgets", nargs="+", type=float, default=list(BUDGETS))
    add("--work", type=Path, default=Path("build/accuracy"), help="where converted models are kept")
    add(
        "--reuse-bundles", action="store_true", help="keep lowbit's earlier results too, as peers' always are"
    )
    add("--write", action="store_true", help=f"put the tables into docs/{PAGE.name}")
    return parser.parse_args()


def _tables(bench: Bench, arguments: argparse.Namespace) -> Iterator[tuple[str, Iterator[Row], str]]:
    task = bench.task

    def chosen(engines: list[Engine]) -> list[Engine]:
        return [each for each in engines if any(text in each.name for text in arguments.engines)]

    if "defaults" in arguments.tables:
        whole = replace(bench, task=replace(task, scored=[*task.scored, *task.unseen]))
        rows = whole.default_rows(chosen([recorded_engine(x, precision=x) for x in ("fp8", "int8", "int4")]))
        yield "defaults", rows, f"Scored on {len(whole.task.scored)} samples. {tables.describe_machine()}."
    if "scores" in arguments.tables:
        yield "scores", bench.score_rows(chosen(_engines(task))), f"{task.data}. {tables.describe_machine()}."
    if "budgets" in arguments.tables:
        yield "budgets", bench.budget_rows(arguments.budgets), ""


def main() -> None:
    arguments = parse_arguments()
    for name in arguments.only:
        task = TASKS[name](arguments.models, arguments.data)
        bench = Bench(task, arguments.work, arguments.reuse_bundles)
        for kind, rows, caption in _tables(bench, arguments):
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
