"""Benchmarks of lowbit beside its peers. Run each from the checkout, as `python -m benchmarks.NAME`."""
