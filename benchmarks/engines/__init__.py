"""lowbit beside ONNX Runtime and OpenVINO: speed-up over ONNX Runtime fp32, accuracy and file size."""
