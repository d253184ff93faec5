from types import SimpleNamespace

import pytest

from compatibility import archive

pytest.register_assert_rewrite("compatibility.comparing")


@pytest.fixture(
    scope="module",
    params=archive.RECORDED,
    ids=lambda path: path.name.removesuffix(archive.SUFFIX),
)
def release(request, tmp_path_factory):
    """A fresh copy of a release's files in ``folder``, and the parts of its record."""
    folder = tmp_path_factory.mktemp("release")
    return SimpleNamespace(folder=folder, **archive.unpack(request.param, folder))
