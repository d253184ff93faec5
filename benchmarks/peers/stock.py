"""What every peer serves: stock ONNX Runtime, set up by the environment that benchmarks/serving.py gives."""

import os

import onnxruntime

PORT, WORKERS, BATCH = (int(os.environ[f"PEER_{name}"]) for name in ("PORT", "WORKERS", "BATCH"))


def load() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["PEER_THREADS"])
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(os.environ["PEER_MODEL"], options)
