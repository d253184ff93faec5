"""Turns an ONNX model into a bundle and a report. pipeline.py lists the stages."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the name of the present step, and the fraction of it that is done."""
