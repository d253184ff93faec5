"""Serving without HTTP: the model registry, admission, batching and metrics."""
