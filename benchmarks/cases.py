"""What the engine benchmark measures: each case is one model, its inputs, and the engines that run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, graphs
from benchmarks.datasets import Feeds, Outputs
from benchmarks.peers import engines as peers
from benchmarks.peers.engines import LOWBIT, ORT_FP32, ORT_INT4, ORT_INT8, Engine


@dataclass(frozen=True)
class Setup:
    """Where the benchmark finds its files. Without `data`, accuracy is measured on the timed inputs."""

    models: Path
    work: Path
    data: Path | None
    samples: int
    openvino_python: Path | None

    def openvino(self, *precisions: str) -> list[Engine]:
        python = self.openvino_python
        return [peers.openvino_engine(python, precision) for precision in precisions] if python else []

    def generated(self, name: str, save: Callable[[Path], None]) -> Path:
        path = self.work / f"{name}.onnx"
        if not path.exists():
            save(self.work / "unfinished.onnx")
            (self.work / "unfinished.onnx").rename(path)
        return path


@dataclass(frozen=True)
class Accuracy:
    heading: str
    score: Callable[[Outputs, Outputs], float]
    samples: Sequence[Feeds]
    format_spec: str = ".4f"


@dataclass(frozen=True)
class Case:
    title: str
    source: Path
    workloads: dict[str, Feeds]
    engines: Sequence[Engine]
    accuracy: Accuracy | None = None
    min_weight_bytes: int = 0
    """Each engine cycles through enough copies of the model to read this much, and so defeat the cache."""
    two_threads: bool = False
    second_baseline: Engine | None = None
    charted: bool = False


def _matmul_engines(setup: Setup) -> list[Engine]:
    openvino = setup.openvino("fp32", "fp16", "fp8", "int8", "int4")
    return [ORT_FP32, *LOWBIT.values(), ORT_INT8, *ORT_INT4, *openvino]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _text_case(setup: Setup, title: str, accuracy: Accuracy | None) -> Case:
    source = datasets.model_file(setup.models, f"{title.lower()}.onnx")
    workloads = {f"{tokens} tokens": datasets.random_token_feeds(source.stem, tokens) for tokens in (16, 128)}
    return Case(title, source, workloads, _matmul_engines(setup), accuracy, charted=True)


def minilm(setup: Setup) -> Case:
    accuracy = None
    if setup.data:
        pairs = datasets.evenly_spaced(datasets.stsb(setup.data), setup.samples)
        feeds = datasets.sentence_feeds(setup.models, "minilm", [pair[0] for pair in pairs])
        accuracy = Accuracy(f"Cosine to fp32, {len(feeds)} STS-B sentences", datasets.mean_cosine, feeds)
    return _text_case(setup, "MiniLM", accuracy)


def distilbert(setup: Setup) -> Case:
    accuracy = None
    if setup.data:
        rows = datasets.evenly_spaced(datasets.sst2(setup.data), setup.samples)
        feeds = datasets.sentence_feeds(setup.models, "distilbert", [row[0] for row in rows])
        heading = f"Agrees with fp32, {len(feeds)} SST-2 sentences"
        accuracy = Accuracy(heading, datasets.top1_agreement, feeds, ".1%")
    return _text_case(setup, "DistilBERT", accuracy)


def resnet50(setup: Setup) -> Case:
    accuracy = None
    if setup.data:
        images = datasets.evenly_spaced(datasets.imagenet(setup.data), setup.samples)
        feeds = [datasets.image_feeds(path) for path, _ in images]
        accuracy = Accuracy(f"Agrees with fp32, {len(feeds)} images", datasets.top1_agreement, feeds, ".1%")
    source = datasets.model_file(setup.models, "resnet50.onnx")
    engines = [ORT_FP32, *LOWBIT.values(), *setup.openvino("fp32", "fp16")]
    return Case(
        "ResNet-50", source, {"1 image": {"pixel_values": _normal(1, 3, 224, 224)}}, engines, accuracy
    )


def layers(setup: Setup) -> Case:
    title = "Four 4096 x 4096 layers, read from memory"
    source, workloads = setup.generated("layers", graphs.save_layer_chain), {"1 row": {"x": _normal(1, 4096)}}
    return Case(title, source, workloads, _matmul_engines(setup), min_weight_bytes=256 << 20)


def threads(setup: Setup) -> Case:
    title = "Four 4096 x 4096 layers, on one thread and two"
    source = setup.generated("layers", graphs.save_layer_chain)
    engines = [ORT_FP32, *LOWBIT.values(), ORT_INT8, *ORT_INT4, *setup.openvino("fp32", "int4")]
    return Case(title, source, {"128 rows": {"x": _normal(128, 4096)}}, engines, two_threads=True)


def conv(setup: Setup, channels: int, side: int) -> Case:
    title = f"3 x 3 Conv with GELU, {channels} channels"
    source = setup.generated(f"conv-{channels}", partial(graphs.save_conv_gelu, channels=channels, side=side))
    workloads = {f"{side} x {side}": {"x": _normal(1, channels, side, side)}}
    ours, theirs = [LOWBIT["fp8"], peers.LOWBIT_FP8_ACTIVATIONS], peers.ORT_FP8_CONV
    engines = [ORT_FP32, *ours, theirs, *setup.openvino("fp32")]
    return Case(title, source, workloads, engines, second_baseline=theirs)


CASES: dict[str, Callable[[Setup], Case]] = {
    "minilm": minilm,
    "distilbert": distilbert,
    "layers": layers,
    "threads": threads,
    "conv-64": partial(conv, channels=64, side=56),
    "conv-256": partial(conv, channels=256, side=14),
    "conv-512": partial(conv, channels=512, side=7),
    "resnet50": resnet50,
}
