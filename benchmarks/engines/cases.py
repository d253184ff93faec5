"""What the engine benchmark measures: each case is one model, its inputs, and the peers that run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Feeds, Outputs
from benchmarks.peers import engines as peers
from benchmarks.peers.engines import ORT_INT8, Engine

_CALIBRATION_SENTENCES, _CALIBRATION_IMAGES = 64, 16


@dataclass(frozen=True)
class Setup:
    """Where the benchmark finds its files. Without `data`, the timed inputs stand in for real samples."""

    models: Path
    data: Path | None
    samples: int | None
    openvino_python: Path | None

    def openvino(self, precision: str, samples: Sequence[Feeds] = ()) -> list[Engine]:
        python = self.openvino_python
        return [peers.openvino_engine(python, precision, samples)] if python else []


@dataclass(frozen=True)
class Score:
    heading: str
    of: Callable[[Outputs, Outputs], float]
    format_spec: str


_COSINE = Score("Cosine to fp32", datasets.mean_cosine, ".4f")
_AGREEMENT = Score("Agrees with fp32", datasets.top1_agreement, ".1%")


@dataclass(frozen=True)
class Case:
    title: str
    source: Path
    workloads: dict[str, Feeds]
    """The first is the one that the chart shows."""
    peers: Sequence[Engine]
    calibration: Sequence[Feeds]
    scored: Sequence[Feeds]
    scored_on: str
    score: Score


def _transformer_peers(setup: Setup, model_type: str, calibration: Sequence[Feeds]) -> list[Engine]:
    fused_fp32, fused_int8 = peers.onnx_runtime_fused(model_type)
    openvino = [*setup.openvino("fp32"), *setup.openvino("int8"), *setup.openvino("int8", calibration)]
    return [fused_fp32, ORT_INT8, fused_int8, *openvino]


def _convolutional_peers(setup: Setup, calibration: Sequence[Feeds]) -> list[Engine]:
    openvino = [*setup.openvino("fp32"), *setup.openvino("int8", calibration)]
    return [peers.onnx_runtime_static(calibration), *openvino]


def _text_case(
    title: str, lengths: Sequence[int], corpus: str, read: Callable[..., list], score: Score, setup: Setup
) -> Case:
    source = datasets.model_file(setup.models, f"{title.lower()}.onnx")
    workloads = {f"{tokens} tokens": datasets.random_token_feeds(source.stem, tokens) for tokens in lengths}

    def sentences(split: str, count: int) -> list[Feeds]:
        if not setup.data:
            return list(workloads.values())
        rows = datasets.evenly_spaced(read(setup.data, split), count)
        return datasets.sentence_feeds(setup.models, source.stem, [row[0] for row in rows])

    calibration = sentences("calibration", _CALIBRATION_SENTENCES)
    engines, scored = _transformer_peers(setup, "bert", calibration), sentences("dev", setup.samples or 256)
    scored_on = f"{corpus} sentences" if setup.data else "random inputs"
    return Case(title, source, workloads, engines, calibration, scored, scored_on, score)


def _image_case(
    title: str,
    file: str,
    samples: int,
    engines: Callable[..., list[Engine]],
    read: Callable[[Path], Feeds],
    setup: Setup,
) -> Case:
    timed = {"pixel_values": np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)}
    calibration = scored = [timed]
    if setup.data:
        images = [path for path, _ in datasets.imagenet(setup.data)]
        seen = datasets.evenly_spaced(images, _CALIBRATION_IMAGES)
        unseen = datasets.evenly_spaced([x for x in images if x not in seen], setup.samples or samples)
        calibration, scored = ([read(path) for path in paths] for paths in (seen, unseen))
    source, others = datasets.model_file(setup.models, file), engines(setup, calibration=calibration)
    scored_on = "ImageNet images" if setup.data else "random inputs"
    return Case(title, source, {"1 image": timed}, others, calibration, scored, scored_on, _AGREEMENT)


_VIT = partial(_transformer_peers, model_type="vit"), partial(datasets.image_feeds, mean=[0.5], std=[0.5])
_CONVOLUTIONAL = _convolutional_peers, datasets.image_feeds

CASES: dict[str, Callable[[Setup], Case]] = {
    "minilm": partial(_text_case, "MiniLM", (128, 16, 512), "STS-B", datasets.stsb, _COSINE),
    "distilbert": partial(_text_case, "DistilBERT", (128, 16, 512), "SST-2", datasets.sst2, _AGREEMENT),
    "resnet50": partial(_image_case, "ResNet-50", "resnet50.onnx", 64, *_CONVOLUTIONAL),
    "vit": partial(_image_case, "ViT", "vit.onnx", 24, *_VIT),
    "mobilenetv3": partial(_image_case, "MobileNetV3-small", "mobilenetv3.onnx", 184, *_CONVOLUTIONAL),
}
