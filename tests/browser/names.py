MARKUP = '<img src=x onerror="alert(1)"> & né #?%20'
"""The name of a model, and of its weight."""
