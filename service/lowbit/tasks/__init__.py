"""Text and images in, vectors and labels out. This package knows no server and no engine.

``inputs`` checks a call and cuts it into pieces, ``model`` answers pieces, and ``answers`` finishes the
result. The first and last need only NumPy, so a server can use them while its workers do the rest.
"""
