"""ONNX Runtime with our operators, reading weights in place from memory that the caller holds."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from lowbit.errors import InferenceError, ModelError
from lowbit.kernels.library import active_isa, library_path
from lowbit.runtime.graph import NO_OPTIMIZER, check_external_data, decode_at_load

_LOG_FATAL_ONLY = 4  # Failures are raised, so logging them would say everything twice.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running |Status Message: "
    r"|/onnxruntime_src/\S+:\d+ (?:.*? was false\. |[\w:<>*& ]+\(.*?\)(?: const)? (?:\[with .*?\] )?)?"
)
_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc|Could not allocate|Unable to allocate")


class OutOfMemoryError(InferenceError):
    """A run needed more memory than the process may have."""

    least_bytes = 0
    """The size of the allocation that failed, if it is known."""


class Engine:
    def __init__(
        self, model: onnx.ModelProto, files: Mapping[str, np.ndarray], threads: int = 1, repack: bool = True
    ) -> None:
        """``files`` holds the bytes of each external-data location; nothing is read from disk.

        Without ``repack``, ONNX Runtime makes no faster private copy of fp32 weights.
        """
        active_isa()
        check_external_data(model, files)
        self._files = {**files, **decode_at_load(model, files)}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_prepacking", "0" if repack else "1")
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")  # Never guessed from the bytes.
        options.add_session_config_entry("session.use_env_allocators", "1")  # If there is one; see arena.py.
        options.add_session_config_entry("session.x64quantprecision", "1")  # 8-bit products never saturate.
        if any(entry.key == NO_OPTIMIZER for entry in model.metadata_props):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.register_custom_ops_library(str(library_path()))
        if buffers := {name: data for name, data in self._files.items() if data.size}:
            options.add_external_initializers_from_files_in_memory(
                list(buffers), list(buffers.values()), [data.size for data in buffers.values()]
            )
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its exceptions share no other base class.
            raise ModelError(f"ONNX Runtime cannot load the graph: {_cause(error)}.") from error
        self._outputs = [output.name for output in model.graph.output]

    def run(
        self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        names = outputs or self._outputs
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise _out_of_memory(error) from error
            raise InferenceError(f"The model cannot run on these inputs: {_cause(error)}.") from error


def _out_of_memory(cause: Exception) -> OutOfMemoryError:
    error = OutOfMemoryError("The model ran out of memory; send smaller inputs.")
    if size := re.search(r"buffer of size (\d+)", str(cause)):
        error.least_bytes = int(size[1])
    return error


def _cause(error: Exception) -> str:
    return _NOISE.sub("", " ".join(str(error).split())).rstrip(". ")
