"""Decides a repository's task, finds or builds its graph, and checks that the two work together."""

import io
from collections.abc import Sequence

import msgspec
import onnx_ir as ir
from PIL import Image

from lowbit.bundle.task import TOKEN_INPUTS, TaskSpec
from lowbit.compiler import normal_form
from lowbit.compiler.frontend.importers import pytorch
from lowbit.compiler.frontend.importers.description import Description, describe_model, label_names
from lowbit.compiler.frontend.importers.encoders import FAMILIES, build_encoder
from lowbit.compiler.frontend.importers.pooling import append_steps
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.compiler.frontend.importers.tokenizer import read_tokenizer
from lowbit.compiler.frontend.importers.writer import GraphWriter
from lowbit.compiler.frontend.interface import tensor_specs
from lowbit.compiler.frontend.roles import smallest_table
from lowbit.compiler.frontend.source import Source, as_model_error, load_source
from lowbit.compiler.serialize import load
from lowbit.errors import InferenceError, ModelError
from lowbit.tasks.inputs import Inputs
from lowbit.tasks.model import Task

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_OUTPUT_ALIASES = {"last_hidden_state": ("token_embeddings",)}


def import_model(repository: Repository, task: str | None, pooling: str | None) -> Source:
    about = describe_model(repository, task, pooling)
    modules, tokenizer = about.modules, b""
    if about.text:
        tokenizer = read_tokenizer(repository, modules.folder, about.config.model_type, modules.lower_case)
    graph = GraphWriter(_find_graph(repository, about))
    with as_model_error():
        x = _find_output(repository, graph.model, about.output)
        if x.dtype != ir.DataType.FLOAT:
            x = graph.cast(x)
        x = append_steps(graph, x, about.steps, repository, takes_text=about.text is not None)
        name = "embedding" if about.kind == "embed" else "logits"
        model = graph.finish(x, name)
        normal_form.run(model)
    spec = TaskSpec(kind="embed", width=1, text=about.text, image=about.image)
    width = _try_out(repository, model, Task(spec, tokenizer))
    model.graph.outputs[0].shape = ir.Shape(["batch", width])
    if about.kind == "rerank" and width > 2:
        raise ModelError(
            f"{repository.name} gives {width} scores for a pair, so it cannot rerank; use classify."
        )
    spec = msgspec.structs.replace(
        spec,
        kind=about.kind,
        width=width,
        pooling=tuple(map(str, about.steps)),
        labels=label_names(about.config, width) if about.kind == "classify" else (),
        activation=about.activation(width),
        source=repository.commit and repository.commit.repository,
        revision=repository.commit and repository.commit.revision,
    )
    tensors = (value.const_value for value in model.graph.initializers.values())
    size_bytes = sum(tensor.nbytes for tensor in tensors if tensor) + len(tokenizer)
    return Source(model, size_bytes, tuple(repository.used), Task(spec, tokenizer))


def _find_graph(repository: Repository, about: Description) -> ir.Model:
    folder, config = about.modules.folder, about.config
    if file := next((folder + name for name in _ONNX_FILES if repository.has(folder + name)), None):
        source = load_source(repository.source_of(file))
        repository.used += source.paths
        if _outputs_named(source.model, about.output) or not repository.has(folder + "model.safetensors"):
            return source.model
    if config.auto_map:
        raise ModelError(
            f"{repository.name} comes with code of its own, which lowbit never runs; if you trust it, export"
            " the model to ONNX, and put that in a copy of its folder as model.onnx."
        )
    if config.quantization_config:
        raise ModelError(f"{repository.name} is already quantized; compile the model that it was made from.")
    family = FAMILIES.get(config.model_type)
    built = family and build_encoder(repository, folder, family, classifies=about.output == "logits")
    return built or pytorch.export(repository, folder, config, about.image, about.output)


def _outputs_named(model: ir.Model, name: str) -> Sequence[ir.Value]:
    names = (name, *_OUTPUT_ALIASES.get(name, ()))
    return [value for value in model.graph.outputs if value.name in names]


def _find_output(repository: Repository, model: ir.Model, name: str) -> ir.Value:
    if found := _outputs_named(model, name):
        return found[0]
    way = "pass --pooling" if name == "pooler_output" else "export it again with that name"
    raise ModelError(
        f"The ONNX file of {repository.name} has the outputs {[value.name for value in model.graph.outputs]},"
        f" but its task needs {name!r}; {way}."
    )


def _try_out(repository: Repository, model: ir.Model, task: Task) -> int:
    """Runs the model on raw inputs, and returns the width of its answers."""
    inputs = tensor_specs(model.graph.inputs, "input")
    names = [spec.name for spec in inputs]
    if not ({"input_ids"} <= set(names) <= set(TOKEN_INPUTS) if task.spec.text else len(names) == 1):
        raise ModelError(
            f"The graph of {repository.name} takes {names}, which lowbit cannot make from text or an image;"
            " compile its ONNX file itself, and call it with tensors."
        )
    if task.spec.text:
        rows = smallest_table(model.graph.inputs[names.index("input_ids")])
        usable = task.encoder.vocabulary.values()
        if rows and max(usable) >= rows:
            raise ModelError(
                f"The tokenizer of {repository.name} has ids up to {max(usable)}, but its model has only"
                f" {rows} tokens; use the tokenizer that the model was trained with."
            )
    picture = io.BytesIO()
    Image.new("RGB", (1, 1)).save(picture, "PNG")
    items = ["a", "a b c"] if task.spec.text else [picture.getvalue()]
    try:
        with as_model_error():
            run = load(model, {})
        for feeds in task.feeds(inputs, Inputs(items, [0, 1], truncate=True)):
            (answer,) = run(feeds).values()
    except InferenceError as error:
        raise ModelError(
            f"{repository.name} fails on a simple input, or only takes fixed sizes. {error}"
        ) from error
    if answer.ndim != 2:
        raise ModelError(
            f"{repository.name} answers with {answer.ndim} axes, where one row for each input is needed;"
            " compile it from an ONNX file, and call it with tensors."
        )
    return int(answer.shape[1])
