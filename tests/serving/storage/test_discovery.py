import pytest

from lowbit.serving.storage.discovery import check_model_name, discover
from support.files import write_files


def test_names_and_versions_come_from_paths(tmp_path):
    names = [
        "a.lowbit",
        "v1.5.lowbit",
        "b/1.lowbit",
        "b/12.lowbit",
        "b/0.lowbit",
        "b/notes.lowbit",
        "._a.lowbit",
    ]
    write_files(tmp_path, dict.fromkeys([*names, "readme.txt", ".git/1.lowbit"], ""))

    def found(*paths):
        return {(source.name, source.version) for source in discover(paths)}

    assert found(tmp_path, tmp_path / "a.lowbit") == {("a", 1), ("v1.5", 1), ("b", 1), ("b", 12)}
    write_files(tmp_path, {"a/1.lowbit": "", "a/2.lowbit": ""})
    assert found(tmp_path / "a") == {("a", 1), ("a", 2)}
    with pytest.raises(ValueError, match="both version 1 of 'a'"):
        found(tmp_path)


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\\b", "a\n", "a\udc80", "a" * 201, "stats"])
def test_names_that_cannot_be_served(name):
    with pytest.raises(ValueError, match="name"):
        check_model_name(name)
