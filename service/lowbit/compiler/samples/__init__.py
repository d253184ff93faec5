"""The inputs on which the compiler runs a model: the user's calibration data, or synthetic ones."""
