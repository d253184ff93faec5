"""One arena of working memory for all of a process's engines, which can be given back to the system.

ONNX Runtime shrinks an arena only at the end of a run, so a tiny model is kept for that purpose.
"""

import functools

import numpy as np
import onnx.parser
import onnxruntime

TINY_MODEL = '<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
_GROW_AS_REQUESTED = 1  # an arena that doubles passes a memory limit early, and never frees its first block


def share_arena() -> None:
    """Makes the engines that this process creates from now on use the arena."""
    _tiny_session()


def shrink_arena() -> None:
    """Frees the blocks that hold no tensor."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _tiny_session().run(None, {"x": np.zeros(0, np.float32)}, options)  # any output would pin a block


@functools.cache
def _tiny_session() -> onnxruntime.InferenceSession:
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT),
        onnxruntime.OrtArenaCfg({"arena_extend_strategy": _GROW_AS_REQUESTED}),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.use_env_allocators", "1")
    model = onnx.parser.parse_model(TINY_MODEL).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
