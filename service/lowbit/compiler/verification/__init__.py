"""Checks that run a model: how far its outputs are from the source's, and whether it can be batched."""
