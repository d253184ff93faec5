import pytest

from support.models import build, normal, parse


@pytest.mark.parametrize("stem", ["v", "model/block/" * 8])
def test_a_graph_with_no_weights_does_not_outgrow_its_source(tmp_path, stem):
    steps = " ".join(f'[n{i}] "{stem}{i + 1}" = Sin("{stem}{i}")' for i in range(500))
    model = parse(f'g (float[n, t, 8] "{stem}0") => (float[n, t, 8] "{stem}500") {{ {steps} }}')
    compiled = build(tmp_path, model).check(**{f"{stem}0": normal(2, 3, 8)})
    assert compiled.graph.ByteSize() <= model.ByteSize() + 1024
