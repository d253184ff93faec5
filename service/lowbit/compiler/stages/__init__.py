"""The steps of a compile, one a file. pipeline.py lists them."""
