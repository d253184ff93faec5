"""A repository's ``config.json``, as transformers and timm write it."""

from typing import Annotated, Any

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Config(msgspec.Struct, frozen=True):
    """What every kind of model says about itself. The defaults are those of transformers."""

    model_type: str = ""
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    max_position_embeddings: int | None = None
    pad_token_id: int | None = None
    id2label: dict[str, str | int] | None = None
    problem_type: str | None = None
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: dict[str, Any] | None = None
    # timm's:
    architecture: str | None = None
    pretrained_cfg: dict[str, Any] | None = None
    num_classes: int | None = None
    global_pool: str | None = None
    model_args: dict[str, Any] = {}
    label_names: list[str] | dict[str, str] | None = None
    label_descriptions: dict[str, str] | None = None

    @property
    def model_class(self) -> str:
        return (self.architectures or [self.architecture or self.model_type])[0]

    @property
    def is_timm(self) -> bool:
        return self.architecture is not None and self.pretrained_cfg is not None


class EncoderConfig(msgspec.Struct, frozen=True):
    """The sizes of a BERT-like encoder."""

    hidden_size: _Count = 768
    num_hidden_layers: _Count = 12
    num_attention_heads: _Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 1
    position_embedding_type: str = "absolute"
    is_decoder: bool = False


class DistilBertConfig(EncoderConfig, frozen=True):
    hidden_size: _Count = msgspec.field(default=768, name="dim")
    num_hidden_layers: _Count = msgspec.field(default=6, name="n_layers")
    num_attention_heads: _Count = msgspec.field(default=12, name="n_heads")
    hidden_act: str = msgspec.field(default="gelu", name="activation")
