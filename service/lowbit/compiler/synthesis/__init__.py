"""Synthetic inputs that resemble real ones, on which a model is calibrated and checked without user data."""
