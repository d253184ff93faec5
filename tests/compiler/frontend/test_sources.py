"""Files, external data and the model hub."""

import gzip

import huggingface_hub
import onnx
import pytest

import lowbit
from support.models import build, normal, two_layers

X = normal(5, 64)


def save_apart(folder, **options):
    folder.mkdir()
    options = {"location": "model.data", "size_threshold": 0} | options
    onnx.save(two_layers(), folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def check(tmp_path, source):
    compiled = build(tmp_path, source)
    compiled.source = two_layers()
    assert compiled.check(x=X).formats == ["fp16", "fp16"]
    return compiled


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    path = save_apart(tmp_path / "source", all_tensors_to_one_file=one_file)
    assert check(tmp_path, path).report.source_bytes == sum(f.stat().st_size for f in path.parent.iterdir())


@pytest.fixture
def snapshot(tmp_path):
    """As Hugging Face's cache has it: links to files that are named by their hashes."""
    blobs, links = save_apart(tmp_path / "blobs").parent, tmp_path / "snapshot/onnx"
    links.mkdir(parents=True)
    for index, file in enumerate(list(blobs.iterdir())):
        (links / file.name).symlink_to(file.rename(blobs / f"hash{index}"))
    return links.parent


def test_symlinked_files(tmp_path, snapshot):
    check(tmp_path, snapshot / "onnx/model.onnx")


def test_a_link_to_the_model_alone(tmp_path):
    (tmp_path / "link.onnx").symlink_to(save_apart(tmp_path / "source"))
    check(tmp_path, tmp_path / "link.onnx")


@pytest.mark.parametrize(("repository", "revision"), [("owner/repo", None), ("owner/repo@v2", "v2")])
def test_the_hub_gives_the_model_and_its_data(tmp_path, snapshot, monkeypatch, repository, revision):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    check(tmp_path, f"hf://{repository}/onnx/model.onnx")
    assert asked == [("owner/repo", f"onnx/model.{kind}", revision) for kind in ("onnx", "data")]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner", "hf://OWNER/REPO/PATH.onnx"),
        ("hf://owner/repo/m.onnx", r"Cannot download m.onnx from owner/repo \(offline\)"),
    ],
)
def test_hub_errors(tmp_path, monkeypatch, address, message):
    def download(*_, **__):
        raise OSError("offline.\nmore")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(lowbit.LowbitError, match=message):
        build(tmp_path, address)


@pytest.mark.parametrize("location", ["../other/model.data", "sub/../../other/model.data", "..\\x", None])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    other = save_apart(tmp_path / "other")
    model = onnx.load(other, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location or str(other.with_suffix(".data"))
    (tmp_path / "upload").mkdir()
    (path := tmp_path / "upload/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(lowbit.LowbitError, match="outside the model's folder"):
        build(tmp_path, path)


def test_data_that_is_short_missing_or_not_loaded(tmp_path):
    path = save_apart(tmp_path / "source")
    with pytest.raises(lowbit.LowbitError, match="pass the model's path"):
        build(tmp_path, onnx.load(path, load_external_data=False))
    path.with_suffix(".data").write_bytes(bytes(100))
    with pytest.raises(lowbit.LowbitError, match="ends before tensor 'W1'"):
        build(tmp_path, path)
    path.with_suffix(".data").unlink()
    with pytest.raises(lowbit.LowbitError, match="put that file beside the model"):
        build(tmp_path, path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no graph"),
        (two_layers().SerializeToString()[:5000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!doctype html>", "web page"),
        (b"PK\x03\x04", "zip archive"),
        (gzip.compress(b"model"), "gunzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(lowbit.LowbitError, match=message):
        build(tmp_path, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "model.data"])
def test_the_source_is_never_overwritten(tmp_path, name):
    path = save_apart(tmp_path / "source")
    before = path.with_name(name).read_bytes()
    with pytest.raises(lowbit.LowbitError, match="the source model"):
        lowbit.compile(path, path.with_name(name))
    assert path.with_name(name).read_bytes() == before


def test_an_inner_value_made_an_output_by_name_alone(tmp_path):
    model = two_layers()
    model.graph.output.add(name="h")
    compiled = build(tmp_path, model, "fp16").check(x=normal(3, 64))
    assert compiled.manifest.outputs[1].dtype == "float32"
    assert compiled.formats == ["fp16", "fp16"]


def test_the_standard_domain_under_its_long_name(tmp_path):
    model = two_layers()
    model.opset_import[0].domain = "ai.onnx"
    assert not build(tmp_path, model, "fp16").check(x=normal(3, 64)).notes
