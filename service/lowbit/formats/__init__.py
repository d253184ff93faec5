"""Number formats: fp8, its scale selection, and 4-bit groups. NumPy and ml_dtypes only."""
