"""The weight formats: one class each, listed in registry.py. NumPy and ml_dtypes only."""
