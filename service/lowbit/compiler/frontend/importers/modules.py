"""Reads what sentence-transformers adds to a repository: the steps after the model, and the prompts."""

from dataclasses import dataclass
from typing import Any

import msgspec

from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.errors import ModelError

# In the order in which several are concatenated.
_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "Identity": "Identity"}
_UNSUPPORTED_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_VECTOR = "sentence_embedding"


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    include_prompt: bool = True

    def __str__(self) -> str:
        return "+".join(self.modes)


@dataclass(frozen=True)
class Dense:
    folder: str
    bias: bool
    activation: str
    """An ONNX operator."""

    def __str__(self) -> str:
        return "dense"


@dataclass(frozen=True)
class Normalize:
    def __str__(self) -> str:
        return "normalize"


@dataclass(frozen=True)
class Truncate:
    width: int

    def __str__(self) -> str:
        return "truncate"


Step = Pooling | Dense | Normalize | Truncate


@dataclass(frozen=True)
class Modules:
    folder: str
    """Where the model and its tokenizer are: empty, or ending in a slash."""
    steps: tuple[Step, ...]
    """Empty, or starting with the pooling."""
    is_cross_encoder: bool
    max_tokens: int | None
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str | None


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class, if it is one of the library's own. Those have moved between its packages."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    @property
    def folder(self) -> str:
        return f"{self.path.rstrip('/')}/" if self.path not in ("", ".") else ""


class _Settings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _TransformerConfig(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None


class _DenseConfig(msgspec.Struct):
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = _VECTOR
    module_output_name: str | None = None


def read_modules(repository: Repository) -> Modules:
    listed = repository.json("modules.json", list[_Module]) if repository.has("modules.json") else []
    if listed and listed[0].kind != "Transformer":
        raise _unsupported(repository, f"the module {listed[0].type}")
    folder = listed[0].folder if listed else ""
    steps = [_step(repository, module) for module in listed[1:] if module.kind != "Dropout"]
    if any(isinstance(step, Pooling) != (index == 0) for index, step in enumerate(steps)):
        raise _unsupported(repository, "modules that do not start by pooling once")
    settings = repository.json("config_sentence_transformers.json", _Settings)
    if steps and settings.truncate_dim:
        steps.append(Truncate(settings.truncate_dim))
    file = folder + "sentence_bert_config.json"
    transformer, stated = repository.json(file, _TransformerConfig), repository.json(file, dict[str, Any])
    if setting := next((name for name in _UNSUPPORTED_SETTINGS if stated.get(name)), None):
        raise _unsupported(repository, f"the setting {setting}")
    if "message" in (transformer.modality_config or ()):
        raise _unsupported(repository, "a chat template")
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise ModelError(
            f"The default prompt of {repository.name} is not among its prompts, {list(prompts)}."
        )
    return Modules(
        folder,
        tuple(steps),
        settings.model_type == "CrossEncoder",
        transformer.max_seq_length,
        transformer.do_lower_case,
        prompts,
        settings.default_prompt_name,
    )


def _step(repository: Repository, module: _Module) -> Step:
    file = module.folder + "config.json"
    if module.kind == "Normalize":
        return Normalize()
    if module.kind not in ("Pooling", "Dense"):
        raise _unsupported(repository, f"the module {module.type}")
    repository.path(file)  # Its defaults would give wrong answers without a word.
    if module.kind == "Pooling":
        return _pooling(repository, repository.json(file, dict[str, Any]))
    dense = repository.json(file, _DenseConfig)
    activation = _ACTIVATIONS.get(dense.activation_function.rpartition(".")[2])
    if activation is None:
        raise _unsupported(repository, f"a Dense module with {dense.activation_function}")
    is_plain = dense.module_input_name == _VECTOR and dense.module_output_name in (None, _VECTOR, "scores")
    if dense.use_residual or not is_plain:
        raise _unsupported(repository, "a Dense module with a residual, or on another value than the vector")
    return Dense(module.folder, dense.bias, activation)


def _pooling(repository: Repository, config: dict[str, Any]) -> Pooling:
    stated = config.get("pooling_mode") or [
        mode for key, mode in _OLD_POOLING_FLAGS.items() if config.get(key)
    ]
    modes = tuple(stated if isinstance(stated, list) else [stated]) or ("mean",)
    for mode in modes:
        if mode not in _OLD_POOLING_FLAGS.values():
            raise _unsupported(repository, f"the pooling mode {mode!r}")
    return Pooling(modes, bool(config.get("include_prompt", True)))


def _unsupported(repository: Repository, what: str) -> ModelError:
    return ModelError(
        f"{repository.name} uses {what}, which lowbit does not implement; export the whole model to ONNX,"
        " compile that file, and call it with tensors."
    )
