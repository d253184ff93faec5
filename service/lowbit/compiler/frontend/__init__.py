"""Fetches and reads the source model, and describes its inputs and outputs."""
