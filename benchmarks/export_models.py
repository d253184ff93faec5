"""Put the reference models and their tokenizers into a folder, skipping those already there.

This needs the model hub and PyTorch, so it runs in an environment of its own (requirements-export.txt).
Each model is one ONNX file with a dynamic batch and, for text, a dynamic sequence length.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET50 = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
MOBILENETV3 = "timm/mobilenetv3_small_100.lamb_in1k"
GPT2 = "openai-community/gpt2"


class Logits(torch.nn.Module):
    """A transformers model with named tensor inputs and its logits as the only output."""

    def __init__(self, model: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True))).logits


def export(
    model: torch.nn.Module, example: dict[str, torch.Tensor], axes: dict[int, str], path: Path, dynamo: bool
) -> None:
    names = list(example)
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in names),), "external_data": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(names, axes) | {"logits": {0: "batch"}}, "opset_version": 17}
    module, inputs = Logits(model, names).eval(), tuple(example.values())
    torch.onnx.export(
        module, inputs, path, input_names=names, output_names=["logits"], dynamo=dynamo, **options
    )


def export_text_model(model: torch.nn.Module, path: Path, dynamo: bool = True) -> None:
    # The example has padding, so that tracing cannot drop the mask.
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    example = {"input_ids": torch.arange(1000, 1018).reshape(2, 9), "attention_mask": mask}
    export(model, example, {0: "batch", 1: "sequence"}, path, dynamo)


def export_distilbert(path: Path, dynamo: bool = True) -> None:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    export_text_model(model, path, dynamo)


def export_gpt2(path: Path) -> None:
    export_text_model(transformers.AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False), path)


def export_image_model(repository: str, path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    export(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}, path, dynamo=True)


def download_minilm(path: Path) -> None:
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), path)


def save_tokenizer(repository: str, path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.save(str(path))


FILES: dict[str, Callable[[Path], None]] = {
    "minilm.onnx": download_minilm,
    "minilm.tokenizer.json": partial(save_tokenizer, MINILM),
    "distilbert.onnx": export_distilbert,
    "distilbert.tokenizer.json": partial(save_tokenizer, DISTILBERT),
    "distilbert-legacy.onnx": partial(export_distilbert, dynamo=False),
    "resnet50.onnx": partial(export_image_model, RESNET50),
    "vit.onnx": partial(export_image_model, VIT),
    "mobilenetv3.onnx": partial(export_image_model, MOBILENETV3),
    "gpt2.onnx": export_gpt2,
    "gpt2.tokenizer.json": partial(save_tokenizer, GPT2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES, metavar="FILE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        path = arguments.folder / name
        if not path.exists():
            unfinished = path.with_name(f"unfinished-{name}")
            FILES[name](unfinished)
            unfinished.rename(path)
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
