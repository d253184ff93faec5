"""Finds the model that a task's request means. It never falls back on another."""

import contextlib

from lowbit.bundle.task import TaskKind
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import NotFoundError, NotReadyError
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.served_model import ServedModel

_NAMES_IN_ERRORS = 20


def default_models(registry: Registry, kind: TaskKind | None = None) -> list[ServedModel]:
    """The default version of each model, or of each that does the task ``kind``."""
    found = []
    for name in dict.fromkeys(model.name for model in registry.models()):
        with contextlib.suppress(LowbitError):  # All its versions may be staged.
            found.append(registry.resolve(name))
    return [m for m in found if kind is None or (m.manifest.task and m.manifest.task.kind == kind)]


def find_model(
    registry: Registry, kind: TaskKind | None, name: str | None, version: str | None = None
) -> ServedModel:
    """``name`` is a model's own, or the ``OWNER/REPO`` that it came from, or None for the only candidate."""
    if name is not None and "/" not in name:
        try:
            return registry.resolve(name, version)
        except NotFoundError:
            if registry.models(name):
                raise
    candidates = matches = default_models(registry, kind)
    if name is not None:
        source = name.removeprefix("hf://")
        matches = [
            m for m in default_models(registry) if m.manifest.task and m.manifest.task.source == source
        ]
        matches = [m for m in matches if m.name == source.partition("/")[2]] or matches
    if len(matches) == 1:
        return registry.resolve(matches[0].name, version)
    if matches:
        raise InvalidInputError(
            f"The server has several models that fit; set model to one of {_names(matches)}."
        )
    loading = {each for each, _ in registry.loading}
    if loading and (name is None or name.rpartition("/")[2] in loading):
        raise NotReadyError("The server is still loading its models; retry shortly.")
    able = f" that can {kind}" if kind else ""
    if not candidates:
        raise NotFoundError(f"The server has no model{able}; serve one with `lowbit serve hf://OWNER/REPO`.")
    raise NotFoundError(f"There is no model {name!r}; the models{able} are {_names(candidates)}.")


def _names(models: list[ServedModel]) -> str:
    more = " and more" if len(models) > _NAMES_IN_ERRORS else ""
    return f"{[model.name for model in models[:_NAMES_IN_ERRORS]]}{more}"
