import numpy as np
import pytest

from lowbit.runtime.batching import RowBatching


@pytest.mark.parametrize("shapes", [[(2, 3), (1, 3)], [(2, 3), ()], [(0, 3)], []])
def test_inputs_without_a_common_batch_axis_run_alone(shapes):
    assert RowBatching(None).key({str(i): np.zeros(shape) for i, shape in enumerate(shapes)}) is None


def test_split_gives_each_request_its_own_rows():
    requests = [{"x": np.array([[1, 2]])}, {"x": np.array([[3, 4], [5, 6]])}]
    joined = RowBatching.join(requests)
    assert joined["x"].tolist() == [[1, 2], [3, 4], [5, 6]]
    parts = RowBatching.split({"y": joined["x"].sum(1)}, requests)
    assert [part["y"].tolist() for part in parts] == [[3], [7, 11]]


@pytest.mark.parametrize("shape", [(), (2,), (4, 3)])
def test_an_output_without_a_row_for_each_input_row_is_not_split(shape):
    requests = [{"x": np.zeros((1, 2))}, {"x": np.zeros((2, 2))}]
    assert RowBatching.split({"y": np.zeros(3), "z": np.zeros(shape)}, requests) is None
