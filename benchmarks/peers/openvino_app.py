"""OpenVINO's side of the benchmarks, run by the Python of its own environment (requirements-openvino.txt).

`convert SOURCE FOLDER PRECISION` writes a model. `serve FD THREADS PRECISION FOLDER...` loads copies of one
and answers on a socket. It times its own turns, so that the socket is not in the figures.
"""

import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import openvino

from benchmarks.timing import take_turn

_NNCF_OPTIONS = {
    "fp8": ("fp8_e4m3", {"all_layers": True}),
    "int8": ("int8_asym", {}),
    "int4": ("int4_asym", {"all_layers": True, "group_size": 64}),
}


def convert(source: str, folder: str, precision: str) -> None:
    model = openvino.Core().read_model(source)
    if precision in _NNCF_OPTIONS:
        import nncf

        mode, options = _NNCF_OPTIONS[precision]
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
    openvino.save_model(model, Path(folder, "model.xml"), compress_to_fp16=precision == "fp16")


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
        print(openvino.__version__.split("-")[0])
    else:
        {"convert": convert, "serve": serve}[sys.argv[1]](*sys.argv[2:])
