"""Whether the callers of one version can call another unchanged."""

from lowbit.bundle.manifest import Manifest, TensorSpec
from lowbit.bundle.signature import describe_shape
from lowbit.bundle.task import TaskSpec


def breaking_change(old: Manifest, new: Manifest) -> str | None:
    """The first difference that would break a caller of ``old``. Wider inputs and more outputs are none."""
    if old.task and (change := _task_change(old.task, new.task)):
        return change
    sides = (
        ("input", old.inputs, new.inputs, _accepts_as_much),
        ("output", old.outputs, new.outputs, _may_have_same_shape),
    )
    for kind, old_specs, new_specs, shape_fits in sides:
        by_name = {spec.name: spec for spec in new_specs}
        for before in old_specs:
            if (after := by_name.pop(before.name, None)) is None:
                return f"it has no {kind} {before.name!r}"
            if after.dtype != before.dtype:
                return f"its {kind} {before.name!r} is {after.dtype}, not {before.dtype}"
            if not shape_fits(before, after):
                shapes = f"{describe_shape(after)}, not {describe_shape(before)}"
                return f"its {kind} {before.name!r} has shape {shapes}"
        if kind == "input" and by_name:
            return f"it needs a new input {next(iter(by_name))!r}"
    return None


def _task_change(old: TaskSpec, new: TaskSpec | None) -> str | None:
    if new is None or new.kind != old.kind:
        return f"it does not {old.kind}"
    if old.text and new.text:
        if new.text.max_tokens < old.text.max_tokens and old.kind != "rerank":  # which always cuts
            return f"it takes {new.text.max_tokens} tokens, not {old.text.max_tokens}"
        if lost := old.text.prompts.keys() - new.text.prompts.keys():
            return f"it has no prompt {min(lost)!r}"
    return None


def _accepts_as_much(old: TensorSpec, new: TensorSpec) -> bool:
    if old.shape is None:
        return new.shape is None
    return new.accepts([size if isinstance(size, int) else -1 for size in old.shape])


def _may_have_same_shape(old: TensorSpec, new: TensorSpec) -> bool:
    if old.shape is None or new.shape is None:
        return True
    return len(old.shape) == len(new.shape) and not any(
        isinstance(before, int) and isinstance(after, int) and before != after
        for before, after in zip(old.shape, new.shape, strict=True)
    )
