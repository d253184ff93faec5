"""Reads how a model's images are prepared, from preprocessor_config.json or timm's ``pretrained_cfg``."""

import math
import re
from typing import Any, get_args

import msgspec

from lowbit.bundle.task import ImageRecipe, Resampling
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.errors import ModelError

PREPROCESSOR_FILE = "preprocessor_config.json"

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers
_COMMON: dict[str, Any] = {"image_mean": 0.5, "image_std": 0.5, "rescale_factor": 1 / 255, "crop_size": 224}
_CLIP = {
    "size": {"shortest_edge": 224},
    "resample": _BICUBIC,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOBILENET = {"size": {"shortest_edge": 256}, "resample": _BILINEAR, "do_center_crop": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"size": [224, 224], "resample": _BILINEAR},
    "deit": {"size": [256, 256], "resample": _BICUBIC, "do_center_crop": True},
    "beit": {"size": [224, 224], "resample": _BICUBIC},
    "siglip": {"size": [224, 224], "resample": _BICUBIC},
    "convnext": {"size": {"shortest_edge": 384}, "resample": _BICUBIC, "crop_pct": 0.875},
    "bit": _CLIP,
    "clip": _CLIP,
    "mobilenetv1": _MOBILENET,
    "mobilenetv2": _MOBILENET,
}
"""What each of transformers' image processors does unless the file says otherwise."""
_PROCESSOR_OF_MODEL = {
    "resnet": "convnext",
    "regnet": "convnext",
    "swin": "vit",
    "swinv2": "vit",
    "dinov2": "bit",
}
_CONVNEXT_SQUASHES_FROM = 384
_FAULTS = (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError, msgspec.ValidationError)


def transformers_recipe(repository: Repository, folder: str, model_type: str) -> ImageRecipe:
    stated = repository.json(folder + PREPROCESSOR_FILE, dict[str, Any])
    named = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*|_", "", str(named or model_type)).lower()
    kind = _PROCESSOR_OF_MODEL.get(kind, kind)
    if kind not in _DEFAULTS or not stated.get("do_resize", True):
        raise _unsupported(repository, f"prepares its inputs with {named or kind}")
    config = _COMMON | _DEFAULTS[kind] | {name: value for name, value in stated.items() if value is not None}
    try:
        resize = _size(config["size"], is_square=isinstance(_DEFAULTS[kind]["size"], list))
        crop = _size(config["crop_size"], is_square=True) if config.get("do_center_crop") else resize
        if kind == "convnext" and isinstance(resize, int):
            crop = resize, resize
            resize = crop if resize >= _CONVNEXT_SQUASHES_FROM else int(resize / config["crop_pct"])
        normalizes = config.get("do_normalize", True)
        return _checked(
            resize=resize,
            crop=crop,
            resampling=get_args(Resampling)[config["resample"]],
            scale=config["rescale_factor"] if config.get("do_rescale", True) else 1.0,
            mean=config["image_mean"] if normalizes else 0.0,
            std=config["image_std"] if normalizes else 1.0,
        )
    except _FAULTS as error:
        raise _unsupported(repository, f"has unusual values in {PREPROCESSOR_FILE} ({error})") from error


def timm_recipe(repository: Repository, config: dict[str, Any]) -> ImageRecipe:
    try:
        channels, height, width = config["input_size"]
        mode = config.get("crop_mode") or "center"
        if channels != 3 or not (mode == "squash" or (mode == "center" and height == width)):
            raise _unsupported(repository, f"crops to {config['input_size']} in the mode {mode!r}")
        resize = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in (height, width)]
        return _checked(
            resize=resize if mode == "squash" else resize[0],
            crop=(height, width),
            crop_rounding="even",
            resampling=config.get("interpolation") or "bicubic",
            scale=1 / 255,
            mean=config.get("mean") or [0.485, 0.456, 0.406],
            std=config.get("std") or [0.229, 0.224, 0.225],
        )
    except ModelError:
        raise
    except _FAULTS as error:
        raise _unsupported(repository, f"has unusual values in pretrained_cfg ({error})") from error


def _size(size: Any, is_square: bool) -> Any:
    """The length of the shorter side, or (height, width). Old files give one number for either."""
    if isinstance(size, dict):
        size = {name: value for name, value in size.items() if value is not None}
        return size["shortest_edge"] if list(size) == ["shortest_edge"] else (size["height"], size["width"])
    return (size, size) if is_square and isinstance(size, int) else size


def _checked(**fields: Any) -> ImageRecipe:
    for name in ("mean", "std"):
        fields[name] = fields[name] if isinstance(fields[name], list) else [fields[name]] * 3
    return msgspec.convert(fields, ImageRecipe)


def _unsupported(repository: Repository, what: str) -> ModelError:
    return ModelError(
        f"{repository.name} {what}, which lowbit does not implement; export the model to ONNX, compile that"
        " file, and call it with tensors."
    )
