"""A bundle's graph, running on its mapped weights."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from lowbit.bundle.manifest import GRAPH_MEMBER, WEIGHTS_MEMBER
from lowbit.bundle.reader import Bundle
from lowbit.bundle.variables import as_feed
from lowbit.errors import BundleError, ModelError
from lowbit.runtime.engine import Engine


def read_graph(bundle: Bundle) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The graph, and the bytes that its external data refers to."""
    try:
        model = onnx.ModelProto.FromString(bytes(bundle.member(GRAPH_MEMBER)))
    except DecodeError as error:
        raise BundleError(f"{bundle.path.name} has a damaged graph; compile it again.") from error
    return model, {WEIGHTS_MEMBER: np.frombuffer(bundle.member(WEIGHTS_MEMBER), np.uint8)}


class Session:
    """Trusts its caller to have checked the feeds against the manifest."""

    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        try:
            self._engine = Engine(*read_graph(bundle), threads)
        except ModelError as error:
            raise BundleError(f"{bundle.path.name} will not load. {error}") from error
        self._compiled_values = {
            spec.name: as_feed(spec, bundle.member(spec.member)) for spec in bundle.manifest.variables
        }

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        variables: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """``variables`` holds values from ``as_feed``; those left out take their compiled values."""
        if self._compiled_values:
            feeds = {**feeds, **self._compiled_values, **(variables or {})}
        return self._engine.run(feeds, outputs)
