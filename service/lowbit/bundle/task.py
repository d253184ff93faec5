"""The manifest's task: how text or images become a graph's inputs, and what its output means."""

from typing import Annotated, Literal

import msgspec

TOKENIZER_MEMBER = "tokenizer.json"

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "pooling_mask")
"""The inputs that a text model's graph may have, each of (batch, tokens). It must have the first."""

TaskKind = Literal["embed", "rerank", "classify"]
Activation = Literal["softmax", "sigmoid", "none"]
Resampling = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_LONGEST_SIDE = 1 << 13


class TextRecipe(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: _Count
    """The longest sequence, with its special tokens."""
    truncation_side: Literal["left", "right"] = "right"
    token_types: bool = True
    """Whether the second text of a pair gets the tokenizer's token types. Otherwise all are 0."""
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    """The name of the prompt that goes before a text when the request names none."""


class ImageRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """Resize, crop the centre, then ``(value * scale - mean) / std``. Sizes are (height, width)."""

    resize: int | tuple[int, int]
    """One number is the length of the shorter side, and keeps the proportions."""
    crop: tuple[int, int]
    crop_rounding: Literal["down", "even"] = "down"
    """How the crop's corner is rounded when it falls between two pixels."""
    resampling: Resampling
    scale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __post_init__(self) -> None:
        # Not by annotation: msgspec 0.23 crashes on a union of a bounded integer and a tuple.
        resized = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize
        if not all(1 <= kept <= side <= _LONGEST_SIDE for kept, side in zip(self.crop, resized, strict=True)):
            raise ValueError(
                f"the crop must fit in the resized image, of at most {_LONGEST_SIDE} pixels a side"
            )


class TaskSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The graph has one output, of (batch, width): pooled vectors, or else logits."""

    kind: TaskKind
    width: _Count
    text: TextRecipe | None = None
    image: ImageRecipe | None = None
    pooling: tuple[str, ...] = ()
    """For information: the steps at the end of the graph that turn its tokens into one vector."""
    labels: tuple[str, ...] = ()
    activation: Activation = "none"
    """What turns logits into scores."""
    source: str | None = None
    """``OWNER/REPO``, for a model from the hub."""
    revision: str | None = None

    def __post_init__(self) -> None:
        if (self.text is None) == (self.image is None):
            raise ValueError("a task takes either text or images")
        if self.kind == "classify" and len(self.labels) != self.width:
            raise ValueError("a classifier needs one label for each score")
        if self.text and self.text.default_prompt not in (None, *self.text.prompts):
            raise ValueError("the default prompt is not among the prompts")
