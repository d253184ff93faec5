"""The reference models as tasks: samples to calibrate on, other samples to score on, and the scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Feeds, Outputs

_CALIBRATION_IMAGES = 32


@dataclass(frozen=True)
class Task:
    title: str
    source: Path
    calibration: Sequence[Feeds]
    scored: Sequence[Feeds]
    data: str
    """Both sets of samples, in words."""
    scores: Callable[[Outputs, Outputs], dict[str, str]]
    """From an engine's digests and fp32's."""
    digest: Callable[[Feeds, np.ndarray], np.ndarray] = lambda feeds, output: output
    """What the scores need of one output."""
    unseen: Sequence[Feeds] = ()
    """Further samples to score on, where no calibration takes them."""


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def _unseen(sentences: Sequence[str], scored: Sequence[str]) -> list[str]:
    """Some sentences occur in both the training and the dev split."""
    seen = set(scored)
    return [sentence for sentence in dict.fromkeys(sentences) if sentence not in seen]


def _sentences(data: Path, split: str) -> list[str]:
    return [sentence for pair in datasets.stsb(data, split) for sentence in pair[:2]]


def _classifier_scores(labels: Sequence[int]) -> Callable[[Outputs, Outputs], dict[str, str]]:
    def scores(outputs: Outputs, references: Outputs) -> dict[str, str]:
        right = np.mean([output.argmax() == label for output, label in zip(outputs, labels, strict=False)])
        agreement = datasets.top1_agreement(outputs, references)
        return {"Agrees with fp32": f"{agreement:.2%}", "Accuracy": f"{right:.2%}"}

    return scores


def _stsb_feeds(models: Path, data: Path, model: str) -> tuple[list[Feeds], list[Feeds], str]:
    scored = _sentences(data, "dev")
    calibration = _unseen(_sentences(data, "calibration"), scored)
    words = (
        f"Calibrated on {len(calibration)} STS-B training sentences, and scored on the {len(scored)}"
        " sentences of the dev split"
    )
    return *(datasets.sentence_feeds(models, model, each) for each in (calibration, scored)), words


def minilm(models: Path, data: Path) -> Task:
    similarities = _ranks(np.array([pair[2] for pair in datasets.stsb(data)]))

    def scores(outputs: Outputs, references: Outputs) -> dict[str, str]:
        vectors = datasets.embeddings(outputs)
        spearman = np.corrcoef(_ranks((vectors[::2] * vectors[1::2]).sum(axis=1)), similarities)[0, 1]
        cosine = datasets.mean_cosine(outputs, references)
        return {"Cosine to fp32": f"{cosine:.4f}", "Spearman": f"{100 * spearman:.2f}"}

    source = datasets.model_file(models, "minilm.onnx")
    return Task("MiniLM", source, *_stsb_feeds(models, data, "minilm"), scores)


def distilbert(models: Path, data: Path) -> Task:
    scored, labels = zip(*datasets.sst2(data), strict=True)
    calibration = _unseen([row[0] for row in datasets.sst2(data, "calibration")], scored)
    return Task(
        "DistilBERT",
        datasets.model_file(models, "distilbert.onnx"),
        datasets.sentence_feeds(models, "distilbert", calibration),
        datasets.sentence_feeds(models, "distilbert", scored),
        f"Calibrated on {len(calibration)} SST-2 training sentences, and scored on the {len(scored)} of the"
        " dev split",
        _classifier_scores(labels),
    )


def image_classifier(title: str, name: str, models: Path, data: Path, **scaling: Sequence[float]) -> Task:
    images = datasets.imagenet(data)
    calibration = datasets.evenly_spaced(images, _CALIBRATION_IMAGES)
    scored = [image for image in images if image not in calibration]
    set_aside = [datasets.image_feeds(path, **scaling) for path, _ in calibration]
    return Task(
        title,
        datasets.model_file(models, f"{name}.onnx"),
        set_aside,
        [datasets.image_feeds(path, **scaling) for path, _ in scored],
        f"Calibrated on {len(calibration)} ImageNet sample images, and scored on the other {len(scored)}",
        _classifier_scores([label for _, label in (*scored, *calibration)]),
        unseen=set_aside,
    )


def _token_losses(feeds: Feeds, logits: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of each token after the first."""
    shifted = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
    following = feeds["input_ids"][0, 1:]
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(following)), following]


def gpt2(models: Path, data: Path) -> Task:
    def scores(outputs: Outputs, references: Outputs) -> dict[str, str]:
        ours, fp32 = (np.exp(np.concatenate(each).mean(dtype=np.float64)) for each in (outputs, references))
        return {"Perplexity": f"{ours:.2f}", "Over fp32": f"{ours / fp32 - 1:+.2%}"}

    source = datasets.model_file(models, "gpt2.onnx")
    return Task("GPT-2", source, *_stsb_feeds(models, data, "gpt2"), scores, _token_losses)


TASKS: dict[str, Callable[[Path, Path], Task]] = {
    "minilm": minilm,
    "distilbert": distilbert,
    "resnet50": partial(image_classifier, "ResNet-50", "resnet50"),
    "mobilenetv3": partial(image_classifier, "MobileNetV3-small", "mobilenetv3"),
    "vit": partial(image_classifier, "ViT", "vit", mean=[0.5], std=[0.5]),
    "gpt2": gpt2,
}
