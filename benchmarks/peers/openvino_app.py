"""OpenVINO's side of the benchmarks, run by the Python of its own environment (requirements-openvino.txt).

`convert SOURCE FOLDER PRECISION CALIBRATION` writes a model. `serve FD THREADS PRECISION FOLDER...` loads
copies of one and answers on a socket. It times its own turns, so that the socket is not in the figures.
"""

import sys
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import openvino

from benchmarks.timing import take_turn


def convert(source: str, folder: str, precision: str, calibration: str) -> None:
    model = openvino.Core().read_model(source)
    if precision != "fp32":
        model = _quantized(model, [dict(np.load(path)) for path in sorted(Path(calibration).iterdir())])
    openvino.save_model(model, Path(folder, "model.xml"), compress_to_fp16=False)


def _quantized(model: openvino.Model, samples: list[dict[str, np.ndarray]]) -> openvino.Model:
    import nncf

    if not samples:
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    has_attention = any(op.get_type_name() == "Softmax" for op in model.get_ops())
    model_type = nncf.ModelType.TRANSFORMER if has_attention else None
    return nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=model_type)


def serve(descriptor: str, threads: str, precision: str, *folders: str) -> None:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": int(threads)}
    if precision == "fp32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"  # The default is bf16 on CPUs that have it.
    core = openvino.Core()
    models = [core.compile_model(Path(folder, "model.xml"), "CPU", settings) for folder in folders]
    runs = [partial(m.create_infer_request().infer, share_inputs=True, share_outputs=True) for m in models]
    with Connection(int(descriptor)) as connection:
        connection.send("ready")
        for feeds, seconds in iter(connection.recv, None):
            if seconds is None:
                connection.send(runs[0](feeds)[0])
            else:
                connection.send(take_turn([partial(run, feeds) for run in runs], seconds))


if __name__ == "__main__":
    if sys.argv[1] == "version":
        print(f"{version('openvino')} with NNCF {version('nncf')}")
    else:
        {"convert": convert, "serve": serve}[sys.argv[1]](*sys.argv[2:])
