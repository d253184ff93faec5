"""Turns an ONNX model into a bundle and a report."""
