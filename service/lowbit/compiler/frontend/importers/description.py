"""What a repository says that its model does, and how its inputs are prepared."""

from dataclasses import dataclass
from typing import cast

from lowbit.bundle.task import Activation, ImageRecipe, TaskKind, TextRecipe
from lowbit.compiler.frontend.importers.config import Config
from lowbit.compiler.frontend.importers.encoders import FAMILIES
from lowbit.compiler.frontend.importers.image_recipe import (
    PREPROCESSOR_FILE,
    timm_recipe,
    transformers_recipe,
)
from lowbit.compiler.frontend.importers.modules import Modules, Pooling, Step, read_modules
from lowbit.compiler.frontend.importers.pytorch import imagenet_labels
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.compiler.frontend.importers.tokenizer import TokenizerConfig
from lowbit.errors import ModelError, OptionError

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")
_EMBEDDERS = ("Model", "ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_POOLING_MODES = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
_NO_LIMIT = 1 << 24  # transformers writes 1e30
_PLAIN_TENSORS = "export it to ONNX, compile that file, and call it with tensors"


@dataclass(frozen=True)
class Description:
    config: Config
    modules: Modules
    kind: TaskKind
    output: str
    """The model's output that the task starts from, by its name in transformers."""
    steps: tuple[Step, ...]
    text: TextRecipe | None
    image: ImageRecipe | None

    def activation(self, width: int) -> Activation:
        """As transformers' pipelines choose. Relevance must lie from 0 to 1, so a reranker always has one."""
        problem = self.config.problem_type if self.kind == "classify" else None
        if self.kind == "embed" or problem == "regression":
            return "none"
        return "sigmoid" if width == 1 or problem == "multi_label_classification" else "softmax"


def describe_model(repository: Repository, task: str | None, pooling: str | None) -> Description:
    """``task`` and ``pooling`` are the user's options."""
    modules = read_modules(repository)
    folder = modules.folder
    if not repository.has(folder + "config.json"):
        raise ModelError(
            f"{repository.name} has no config.json, so it is not a model of transformers or timm; name an"
            " ONNX file in it instead."
        )
    config = repository.json(folder + "config.json", Config)
    takes_images = config.is_timm or repository.has(folder + PREPROCESSOR_FILE)
    if takes_images and any(repository.has(folder + name) for name in _TOKENIZER_FILES):
        raise ModelError(
            f"{repository.name} is a {config.model_class}, which takes more than one kind of input;"
            f" {_PLAIN_TENSORS}."
        )
    kind = _kind(repository, config, modules, cast(TaskKind | None, task), pooling)
    if takes_images and kind == "rerank":
        raise ModelError(f"{repository.name} takes images, so it cannot rerank.")
    steps = _steps(repository, config, modules, kind, pooling, takes_images)
    output = "last_hidden_state" if steps else "pooler_output" if kind == "embed" else "logits"
    if not takes_images:
        return Description(
            config, modules, kind, output, steps, _text_recipe(repository, config, modules), None
        )
    if config.is_timm:
        image = timm_recipe(repository, config.pretrained_cfg or {})
    else:
        image = transformers_recipe(repository, folder, config.model_type)
    return Description(config, modules, kind, output, steps, None, image)


def label_names(config: Config, count: int) -> tuple[str, ...]:
    named = (
        config.id2label or config.label_names or (imagenet_labels(count) if config.is_timm else None) or {}
    )
    names = named if isinstance(named, dict) else {str(index): name for index, name in enumerate(named)}
    if names and set(names) != set(map(str, range(count))):
        raise ModelError(f"config.json names {len(names)} labels, but the model scores {count}; correct it.")
    labels = (str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    return tuple((config.label_descriptions or {}).get(label, label) for label in labels)


def _kind(
    repository: Repository, config: Config, modules: Modules, task: TaskKind | None, pooling: str | None
) -> TaskKind:
    name = config.model_class
    classifies = config.num_classes != 0 if config.is_timm else name.endswith(_CLASSIFIERS)
    has_scores = modules.is_cross_encoder if modules.steps else classifies
    if task not in (None, "embed"):
        if pooling:
            raise OptionError(f"pooling is for embedding, and the task is {task}; leave one out.")
        if not has_scores and config.architectures:
            raise ModelError(f"{repository.name} is a {name}, which has no classifier, so it cannot {task}.")
    if task or pooling:
        return task or "embed"
    if has_scores:
        is_marked = config.sbert_ce_default_activation_function or config.sentence_transformers
        has_one_score = len(config.id2label or ()) == 1 and name.endswith("ForSequenceClassification")
        reranks = has_one_score and (is_marked or modules.is_cross_encoder or config.problem_type is None)
        return "rerank" if reranks or modules.steps else "classify"
    if modules.steps or config.is_timm or not config.architectures or name.endswith(_EMBEDDERS):
        return "embed"
    raise ModelError(
        f"{repository.name} is a {name}, and lowbit's tasks are to embed, rerank and classify whole texts or"
        f" images; {_PLAIN_TENSORS}, or pass --pooling to embed with it."
    )


def _steps(
    repository: Repository,
    config: Config,
    modules: Modules,
    kind: TaskKind,
    pooling: str | None,
    takes_images: bool,
) -> tuple[Step, ...]:
    asked = Pooling((_POOLING_MODES[pooling],)) if pooling else None
    if modules.steps or config.is_timm:
        own = str(modules.steps[0]) if modules.steps else "its own"
        if asked and str(asked) != own:
            raise OptionError(
                f"pooling cannot change, as {repository.name} was trained with {own} pooling; leave it out."
            )
        if takes_images and modules.steps and own not in _POOLING_MODES.values():
            raise ModelError(
                f"{repository.name} pools an image's patches by {own}, which lowbit does not implement;"
                f" {_PLAIN_TENSORS}."
            )
        return modules.steps
    if asked:
        return (asked,)
    if kind == "embed" and not takes_images:
        raise ModelError(
            f"{repository.name} does not say how its tokens are pooled into one vector; see its model card,"
            " and run `lowbit compile` with --pooling mean, cls or last."
        )
    return ()


def _text_recipe(repository: Repository, config: Config, modules: Modules) -> TextRecipe:
    """The limit that sentence-transformers or else the tokenizer states, within the model's positions."""
    tokenizer = repository.json(modules.folder + "tokenizer_config.json", TokenizerConfig)
    family, positions = FAMILIES.get(config.model_type), config.max_position_embeddings
    if family:
        positions = positions or 512
        if family.positions_follow_padding_id:
            positions -= 1 + (1 if config.pad_token_id is None else config.pad_token_id)
    stated = (modules.max_tokens or tokenizer.model_max_length, positions)
    limits = [int(limit) for limit in stated if limit and 0 < limit < _NO_LIMIT]
    if not limits:
        raise ModelError(
            f"{repository.name} does not say how many tokens it takes; in a copy of its folder, set"
            " model_max_length in tokenizer_config.json."
        )
    return TextRecipe(
        max_tokens=min(limits),
        truncation_side=tokenizer.truncation_side,
        token_types="token_type_ids" in (tokenizer.model_input_names or ["token_type_ids"]),
        prompts=modules.prompts,
        default_prompt=modules.default_prompt,
    )
