"""Exports any other architecture with PyTorch, using the code of transformers or timm, never its own."""

import contextlib
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowbit.bundle.task import ImageRecipe
from lowbit.compiler.frontend.importers.config import Config
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.compiler.frontend.importers.weights import weight_files
from lowbit.compiler.frontend.source import load_source
from lowbit.errors import LowbitError, ModelError

_EXAMPLE_TOKENS = 9


def export(
    repository: Repository, folder: str, config: Config, image: ImageRecipe | None, output: str
) -> ir.Model:
    """A graph with one output: ``logits``, ``last_hidden_state`` or ``pooler_output``."""
    _require(repository, config, "torch", "timm" if config.is_timm else "transformers")
    files = weight_files(repository, folder)
    with _quietly(), tempfile.TemporaryDirectory() as scratch:
        try:
            if config.is_timm:
                module = _load_timm(repository, config, files, output)
            else:
                module = _load_transformers(repository, folder, output, takes_text=image is None)
            _export(module, config, image, output, Path(scratch) / "model.onnx")
        except (LowbitError, MemoryError):
            raise
        except Exception as error:
            cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
            raise ModelError(
                f"PyTorch could not export {repository.name} ({cause:.300}); export it to ONNX yourself, and"
                " put that in its folder as model.onnx."
            ) from error
        return load_source(Path(scratch) / "model.onnx").model  # Its mapped weights outlive their file.


def imagenet_labels(classes: int) -> list[str] | None:
    """timm's repositories leave ImageNet's labels to the library."""
    if not importlib.util.find_spec("timm"):
        return None
    import timm.data

    subset = timm.data.infer_imagenet_subset({"num_classes": classes})
    info = subset and timm.data.ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(classes)] if info else None


def _require(repository: Repository, config: Config, *packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise ModelError(
            f"{repository.name} is a {config.model_class} with no ONNX file, and exporting it needs PyTorch;"
            " install lowbit with its torch extra, as in `pip install '.[torch]'`. The bundle then serves"
            " without it."
        )


def _load_timm(repository: Repository, config: Config, files: list[Path], output: str) -> Any:
    import safetensors.torch
    import timm

    if not timm.is_model(config.architecture) or any("pretrained" in name for name in config.model_args):
        raise ModelError(f"timm cannot build the {config.architecture} of {repository.name}; upgrade timm.")
    stated = {"num_classes": config.num_classes, "global_pool": config.global_pool}
    arguments = {name: value for name, value in stated.items() if value is not None} | config.model_args
    overlay = {name: value for name, value in (config.pretrained_cfg or {}).items() if name == "input_size"}
    build = timm.models.model_entrypoint(config.architecture)
    module = build(pretrained=False, pretrained_cfg_overlay=overlay, **arguments)
    module.load_state_dict({k: v for file in files for k, v in safetensors.torch.load_file(file).items()})
    if output != "logits":
        module.reset_classifier(0)
    return module


def _load_transformers(repository: Repository, folder: str, output: str, takes_text: bool) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    kind = "ForSequenceClassification" if takes_text else "ForImageClassification"
    module, found = getattr(transformers, "AutoModel" + (kind if output == "logits" else "")).from_pretrained(
        repository.path(folder + "config.json").parent,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    missing = sorted(
        key for key in found["missing_keys"] if output != "last_hidden_state" or "pooler" not in key
    )
    if missing:  # transformers would fill these with random numbers.
        way = "pass --pooling cls or --pooling mean" if "pooler" in missing[0] else "check the task"
        raise ModelError(f"{repository.name} has no weight {missing[0]!r}; {way}.")
    module.config.use_cache = False
    return module


def _export(module: Any, config: Config, image: ImageRecipe | None, output: str, path: Path) -> None:
    import torch

    if image:
        example, axes = {"pixel_values": torch.zeros(2, 3, *image.crop)}, {0: "batch"}
    else:
        mask = torch.ones(2, _EXAMPLE_TOKENS, dtype=torch.int64)
        mask[1, -2:] = 0  # so that tracing cannot drop the mask
        example, axes = {"input_ids": mask + 4, "attention_mask": mask}, {0: "batch", 1: "sequence"}
        if (getattr(module.config, "type_vocab_size", 0) or 0) > 1:
            example["token_type_ids"] = torch.zeros_like(mask)
    names = list(example)

    def forward(self: Any, *inputs: Any) -> Any:
        if config.is_timm:
            return self.model(*inputs)
        y = getattr(self.model(**dict(zip(names, inputs, strict=True))), output)
        if output == "last_hidden_state":  # A convolutional model's is (batch, channels, height, width).
            return y.flatten(2).transpose(1, 2) if y.ndim == 4 else y
        return y.flatten(1)

    wrapper = type("Model", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = module
    torch.onnx.export(
        wrapper.eval(),
        tuple(example.values()),
        path,
        input_names=names,
        output_names=[output],
        dynamic_shapes=(tuple(axes for _ in names),),
        dynamo=True,
        verbose=False,
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints and warns about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
