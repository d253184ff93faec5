"""What the compiler's stages share: the request, and all that has been learned about the model so far."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lowbit.bundle.manifest import SampleSpec, TensorSpec, VariableSpec
from lowbit.bundle.variables import Value, as_feed
from lowbit.compiler.frontend.source import SourceLike
from lowbit.compiler.lowering import lower
from lowbit.compiler.lowering.activations import Fp8Scale
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.calibration.padding import Padding
from lowbit.compiler.quantization.compression import Stored
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.serialize import engine_for
from lowbit.compiler.verification.probing import Tensors
from lowbit.report.data import OutputReport

Progress = Callable[[str, float], None]
"""Told what is under way, and the fraction of that stage which is done."""


@dataclass
class Job:
    source: SourceLike
    output: Path
    options: Options
    progress: Progress = lambda stage, fraction: None
    calibration: object = None
    preset_values: Mapping[str, Value] = field(default_factory=dict)
    """Variables whose compiled value is given in their own format, not rounded from the model's."""
    variable_bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    model: ir.Model = field(init=False)
    """The fp32 graph."""
    source_bytes: int = 0
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    variables: dict[str, np.ndarray] = field(default_factory=dict)
    samples: dict[str, SampleSpec] = field(default_factory=dict)
    batchable: bool = False

    fitting_feeds: list[Tensors] = field(default_factory=list)
    ranking_feeds: list[Tensors] = field(default_factory=list)
    checking_feeds: list[Tensors] = field(default_factory=list)
    """Held back: nothing is fitted to them."""
    padding: Padding = field(default_factory=Padding)
    checking_samples: int = 0
    expected: list[Tensors] = field(default_factory=list)
    """The source model's answers to the checking feeds."""

    layers: list[Layer] = field(default_factory=list)
    plan: dict[str, Stored] = field(default_factory=dict)
    choices: dict[str, list[Stored]] = field(default_factory=dict)
    """For a budget, the ways to store each layer that it may widen, narrowest first."""
    predicted: list[list[float]] = field(default_factory=list)
    """The squared error that each of those choices adds. Neither depends on the size of the budget."""
    variable_specs: dict[str, VariableSpec] = field(default_factory=dict)
    activation_scales: dict[str, Fp8Scale] = field(default_factory=dict)
    measured: tuple[OutputReport, ...] = ()
    passes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def lowered(self, plan: Mapping[str, Stored]) -> ir.Model:
        return lower(self.model, self.variables, plan, self.options, self.activation_scales)

    def checked_answers(self, plan: Mapping[str, Stored]) -> tuple[Iterator[Tensors], Iterator[Tensors]]:
        """The source's answers to the checking feeds, and the plan's, without padded positions."""
        feeds, real = self.checking_feeds, self.padding.real_outputs
        return map(real, feeds, self.expected), map(
            real, feeds, self.answers(self.lowered(plan), feeds, plan)
        )

    def answers(
        self, model: ir.Model, feeds: list[Tensors], plan: Mapping[str, Stored] | None = None
    ) -> Iterator[Tensors]:
        """Loads a model now, and runs it lazily. ``plan`` is the one that it was lowered with, if any."""
        engine = engine_for(model)
        variables = {
            name: as_feed(self.variable_specs[name], plan[name].data) if plan else value
            for name, value in self.variables.items()
        }
        types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        return (
            engine.run({name: x.astype(types[name], copy=False) for name, x in each.items()} | variables)
            for each in feeds
        )
