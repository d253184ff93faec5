"""Imports a model with its task from a repository on the hub, or a folder in the hub's layout."""

import os

from lowbit.bundle.files import user_path
from lowbit.bundle.task import TaskSpec
from lowbit.compiler.frontend import hub
from lowbit.compiler.frontend.importers.repository import HubRepository, Repository
from lowbit.compiler.frontend.source import Source, SourceLike, load_source
from lowbit.errors import OptionError


def read_source(source: SourceLike, task: str | None = None, pooling: str | None = None) -> Source:
    """Imports a repository or a folder with its task. Anything else is read as an ONNX model."""
    if repository := _repository(source):
        from lowbit.compiler.frontend.importers.importer import import_model  # An ONNX file needs none of it.

        return import_model(repository, task, pooling)
    if task or pooling:
        raise OptionError(
            f"{'task' if task else 'pooling'} needs the model's tokenizer or image preprocessing; pass"
            " hf://OWNER/REPO or a folder in the hub's layout, and not an ONNX file."
        )
    return load_source(source)


def read_source_of(task: TaskSpec | None, source: SourceLike) -> Source:
    """The source of a bundle that has this task, imported with the options that the bundle shows."""
    if task is None or not (repository := _repository(source)):
        return load_source(source)
    from lowbit.compiler.frontend.importers.importer import import_model

    options: dict[tuple[str, ...], str] = {("mean",): "mean", ("cls",): "cls", ("lasttoken",): "last"}
    return import_model(repository, task.kind, options.get(task.pooling) if task.kind == "embed" else None)


def _repository(source: SourceLike) -> Repository | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if name := hub.repository_name(str(source)):
        return HubRepository(name)
    return Repository(user_path(source)) if user_path(source).is_dir() else None
