"""The native operators, and the layout of the weights that they read."""
