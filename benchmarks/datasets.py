"""The public data as model inputs, and the scores that compare a model's outputs with fp32's."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

T = TypeVar("T")
Feeds = dict[str, np.ndarray]
Outputs = Sequence[np.ndarray]
"""A model's first output, for each sample."""


def model_file(models: Path, name: str) -> Path:
    if not (models / name).is_file():
        raise SystemExit(f"{models / name} is missing; make it with benchmarks/export_models.py {models}.")
    return models / name


def stsb(data: Path, split: str = "dev") -> list[tuple[str, str, float]]:
    """Pairs of sentences with their similarity, from 0 to 5."""
    with (data / f"stsb_{split}.csv").open(newline="", encoding="utf-8") as file:
        return [(first, second, float(similarity)) for first, second, similarity in csv.reader(file)]


def sst2(data: Path, split: str = "dev") -> list[tuple[str, int]]:
    """Sentences with their sentiment, 0 or 1."""
    lines = (data / f"sst2_{split}.tsv").read_text(encoding="utf-8").splitlines()
    return [(sentence, int(label)) for sentence, label in (line.rsplit("\t", 1) for line in lines)]


def imagenet(data: Path) -> list[tuple[Path, int]]:
    """Image files with their class."""
    return [(path, int(path.name.split("_")[0])) for path in sorted((data / "imagenet").glob("*.jpg"))]


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items from all over a data set, which may be sorted by topic or class."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def token_feeds(model: str, token_ids: Iterable[int]) -> Feeds:
    """One unpadded sequence as the inputs of a reference text model."""
    ids = np.array([list(token_ids)], np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if model == "minilm" else feeds


def random_token_feeds(model: str, tokens: int) -> Feeds:
    return token_feeds(model, np.random.default_rng(tokens).integers(1000, 20000, tokens))


def sentence_feeds(models: Path, model: str, sentences: Iterable[str]) -> list[Feeds]:
    tokenizer = Tokenizer.from_file(str(model_file(models, f"{model}.tokenizer.json"))).compile()
    return [token_feeds(model, tokenizer.encode(sentence).ids) for sentence in sentences]


def image_feeds(
    path: Path, mean: Sequence[float] = (0.485, 0.456, 0.406), std: Sequence[float] = (0.229, 0.224, 0.225)
) -> Feeds:
    """The central 87.5% of the shorter side, at 224 pixels, normalised by default as for ResNet-50."""
    with Image.open(path) as image:
        side = 0.875 * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
        pixels = np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC, box)) / 255
    normalised = (pixels - mean) / std
    return {"pixel_values": np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)}


def embeddings(outputs: Outputs) -> np.ndarray:
    """Unit-length sentence embeddings: the mean over the tokens of each unpadded sequence."""
    pooled = np.stack([output[0].mean(axis=0, dtype=np.float64) for output in outputs])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def mean_cosine(outputs: Outputs, references: Outputs) -> float:
    return float((embeddings(outputs) * embeddings(references)).sum(axis=1).mean())


def top1_agreement(outputs: Outputs, references: Outputs) -> float:
    return float(np.mean([a.argmax() == b.argmax() for a, b in zip(outputs, references, strict=True)]))


def relative_error(outputs: Outputs, references: Outputs) -> float:
    got, expected = (np.concatenate(arrays, axis=None, dtype=np.float64) for arrays in (outputs, references))
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
