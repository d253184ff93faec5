"""Every way to hand over the same samples gives the same bundle, byte for byte."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import lowbit
from compiler.correlated import correlated, padded, sentences, tokens_model
from support.models import build, linear, normal, parse

X = correlated(24).astype(np.float16).astype(np.float32)


def bundle_bytes(folder, model, calibration):
    return build(folder, model, "int4", calibration=calibration).path.read_bytes()


@pytest.fixture(scope="module")
def from_a_dict(tmp_path_factory):
    return bundle_bytes(tmp_path_factory.mktemp("dict"), linear(), {"x": X})


def save_folder(folder, arrays):
    (folder / "data").mkdir()
    for index, array in enumerate(arrays):
        np.save(folder / "data" / f"{index:03}.npy", array)
    (folder / "data" / "README.txt").write_text("What these are.")
    (folder / "data" / "._000.npy").write_bytes(b"\0\5\26\7 macOS leaves these")


FORMS = {
    "npz": lambda d: np.savez(d / "data.npz", x=X),
    "compressed": lambda d: np.savez_compressed(d / "data.npz", x=X),
    "float64": lambda d: np.savez(d / "data.npz", x=X.astype(np.float64)),
    "float16": lambda d: np.savez(d / "data.npz", x=X.astype(np.float16)),
    "big-endian, by columns": lambda d: np.savez(d / "data.npz", x=np.asfortranarray(X.astype(">f4"))),
    "extra arrays": lambda d: np.savez(d / "data.npz", labels=[1, 2], notes=np.array([{}]), x=X),
    "unnamed": lambda d: np.savez(d / "data.npz", X),
    "stacked batches of one": lambda d: np.savez(d / "data.npz", x=X[:, None]),
    "repeated samples": lambda d: np.savez(d / "data.npz", x=np.concatenate([X, X[:9]])),
    "npy": lambda d: np.save(d / "data.npy", X),
    "a folder of batches": lambda d: save_folder(d, np.split(X, [5, 6, 20])),
    "a folder of bare samples": lambda d: save_folder(d, X),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_of_floats(tmp_path, from_a_dict, form):
    FORMS[form](tmp_path)
    assert bundle_bytes(tmp_path, linear(), str(next(tmp_path.glob("data*")))) == from_a_dict


def test_nested_lists(tmp_path, from_a_dict):
    assert bundle_bytes(tmp_path, linear(), {"x": X.tolist()}) == from_a_dict


def test_other_samples_give_another_bundle(tmp_path, from_a_dict):
    assert bundle_bytes(tmp_path, linear(), {"x": correlated(24, seed=1)}) != from_a_dict


@pytest.fixture(scope="module")
def from_padded_tokens(tmp_path_factory):
    return bundle_bytes(tmp_path_factory.mktemp("tokens"), tokens_model(), padded(sentences()))


@pytest.mark.parametrize(("ids", "mask"), [(np.int32, np.int32), (np.uint16, bool), (np.float64, np.float32)])
def test_tokens_in_other_types(tmp_path, from_padded_tokens, ids, mask):
    data = padded(sentences())
    np.savez(tmp_path / "data.npz", mask=data["mask"].astype(mask), ids=data["ids"].astype(ids))
    assert bundle_bytes(tmp_path, tokens_model(), tmp_path / "data.npz") == from_padded_tokens


def test_a_folder_with_different_sequence_lengths(tmp_path, from_padded_tokens):
    for index, row in enumerate(sentences()):
        np.savez(tmp_path / f"{index:03}.npz", ids=row[None], mask=np.ones_like(row)[None])
    assert bundle_bytes(tmp_path, tokens_model(), tmp_path) == from_padded_tokens


def test_a_folder_with_a_file_for_each_input(tmp_path, from_padded_tokens):
    for name, array in padded(sentences()).items():
        np.save(tmp_path / name, array)
    assert bundle_bytes(tmp_path, tokens_model(), tmp_path) == from_padded_tokens


def test_padding_counts_for_nothing(tmp_path, from_padded_tokens):
    assert bundle_bytes(tmp_path, tokens_model(), padded(sentences(), 50, filler=7)) == from_padded_tokens


def test_padding_that_the_model_needs_counts_for_nothing_either(tmp_path):
    first, second = (bundle_bytes(tmp_path, tokens_model(12), padded(sentences(), filler=n)) for n in (0, 7))
    assert first == second


def test_a_fixed_batch_and_an_input_given_once(tmp_path):
    model = parse(
        "g (float[4, 64] x, float gain) => (float[4, 32] y) { h = Mul(x, gain)  y = MatMul(h, W) }",
        W=normal(64, 32),
    )
    compiled = build(tmp_path, model, "int4", calibration={"x": correlated(35), "gain": 2.0})
    assert compiled.check(x=correlated(4, seed=1), gain=np.array(2, np.float32)).report.samples == 2


class Trap:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "save",
    [
        lambda file, trap: np.savez(file, x=np.array([trap])),
        lambda file, trap: np.save(file, np.array([trap])),
        lambda file, trap: pickle.dump(trap, file),
    ],
)
def test_nothing_is_unpickled(tmp_path, save):
    with (tmp_path / "data.npz").open("wb") as file:
        save(file, Trap(tmp_path / "sprung"))
    with pytest.raises(lowbit.LowbitError, match=r"never unpickles|not a whole \.npz"):
        build(tmp_path, linear(), "int4", calibration=tmp_path / "data.npz")
    assert not (tmp_path / "sprung").exists()


TOKENS = padded(sentences())


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (linear, {"a": X, "b": X}, r"'x' is missing .* has \['a', 'b'\]"),
        (linear, {"x": X[:, :60]}, r"shape \[24, 60\], but the model expects \[.*64\]"),
        (linear, {"x": X[:0]}, "is empty"),
        (linear, {"x": X[:1]}, "only one distinct sample"),
        (linear, {"x": np.ones((9, 64))}, "only one distinct sample"),
        (linear, {"x": np.where(X > 3, np.nan, X)}, "NaN or infinity"),
        (linear, {"x": X.astype(np.float64) * 1e300}, "NaN or infinity as float32"),
        (linear, {"x": X.astype(str)}, "but the model expects float32"),
        (linear, {"x": [[1.0] * 64, [1.0]]}, "not one array"),
        (linear, "~nosuchuser/data.npz", "nosuchuser"),
        (linear, 7, "pass a path or a dict"),
        (tokens_model, {**TOKENS, "ids": TOKENS["ids"] + 0.5}, r"\.5, which is not a value of int64"),
        (tokens_model, {**TOKENS, "ids": TOKENS["ids"][:30]}, "different numbers of samples"),
        (tokens_model, {**TOKENS, "ids": TOKENS["ids"] + 100}, "sample does not suit the model"),
        (tokens_model, {**TOKENS, "ids": TOKENS["ids"][:, :7]}, "sample does not suit the model"),
    ],
)
def test_bad_samples_are_named(tmp_path, model, data, message):
    with pytest.raises(lowbit.LowbitError, match=message) as raised:
        build(tmp_path, model(), "int4", calibration=data)
    assert isinstance(raised.value, ValueError)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.npz", "Cannot read .*absent.npz"),
        ("cut.npz", "cut.npz is not a whole"),
        ("empty.npz", "empty.npz is not a whole"),
        ("text.csv", "text.csv is not a whole .npz or .npy"),
        ("folder", "has no .npz or .npy file"),
        ("bare.npy", "'ids' is missing from bare.npy, which has one unnamed array"),
    ],
)
def test_bad_files_are_named(tmp_path, name, message):
    np.savez(tmp_path / "whole.npz", **TOKENS)
    np.save(tmp_path / "bare.npy", TOKENS["ids"])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:-200])
    (tmp_path / "empty.npz").touch()
    (tmp_path / "text.csv").write_text("1,2,3\n")
    (tmp_path / "folder").mkdir()
    with pytest.raises(lowbit.LowbitError, match=message):
        build(tmp_path, tokens_model(), "int4", calibration=tmp_path / name)
