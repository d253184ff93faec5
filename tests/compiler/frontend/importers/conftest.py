import pytest

import lowbit


@pytest.fixture
def compiled(tmp_path):
    """Compiles a model's folder, at fp32 unless told otherwise, and returns its Runner."""

    def compile(model, **options):
        lowbit.compile(model.folder, tmp_path / "model.lowbit", **{"precision": "fp32", **options})
        return lowbit.Runner(tmp_path / "model.lowbit")

    return compile
