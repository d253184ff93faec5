"""Finds the weights, and chooses how each is stored."""
