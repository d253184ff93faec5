"""Benchmarks of lowbit beside its peers. Run each from the checkout, as `python -m benchmarks.NAME`."""

import os

# ONNX Runtime, OpenVINO and NNCF upload telemetry without these. Subprocesses inherit them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
