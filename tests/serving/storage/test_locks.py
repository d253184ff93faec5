import pytest

from lowbit.serving.storage.locks import hold, is_held, lock_folder


def test_a_file_is_held_until_its_last_holder_closes_it(tmp_path):
    path = tmp_path / "value.bin"
    assert not is_held(path)
    path.write_bytes(b"kept")
    with hold(path):
        hold(path).close()
        assert is_held(path)
    assert not is_held(path)
    assert path.read_bytes() == b"kept"


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (False, False)])
def test_only_shared_folder_locks_go_together(tmp_path, first, second):
    with lock_folder(tmp_path, shared=first), pytest.raises(BlockingIOError):
        lock_folder(tmp_path, shared=second, wait=False)
    with lock_folder(tmp_path, shared=True, wait=False):
        lock_folder(tmp_path, shared=True, wait=False).close()
