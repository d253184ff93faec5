"""Reads a graph without running it: the size of every value, and where one axis of the inputs goes.

Only the inputs' own shapes are trusted. ``trace.py`` walks the graph, ``facts.py`` says what it learns about
a value, and ``rules/`` has the meaning of each operator. An operator without a rule proves nothing.

Two things are taken for granted: no size reaches 2^31, and a computed size of 0 in a Reshape's target means
an empty axis, although ONNX would read it as "the same as before".
"""
