import hashlib
import json
import zipfile

import numpy as np
import pytest

from bundle.editing import read_members, rewrite
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.writer import write_bundle
from lowbit.errors import BundleError
from lowbit.report.data import read_report
from support.models import build, two_layers


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return build(tmp_path_factory.mktemp("good"), two_layers(), "int4", variable=["W2", "b"]).path


@pytest.fixture
def bad(tmp_path):
    return tmp_path / "bad.lowbit"


def contents(path):
    bundle = open_bundle(path)
    return bundle.digest, {name: bytes(bundle.member(name)) for name in bundle.manifest.members}


def test_it_is_a_plain_zip_with_aligned_members_and_checksums(good):
    members, bundle = read_members(good), open_bundle(good)
    manifest = members.pop("manifest.json")
    assert contents(good) == (hashlib.sha256(manifest).hexdigest(), members)
    for name, checksum in json.loads(manifest)["members"].items():
        assert checksum["sha256"] == hashlib.sha256(members[name]).hexdigest()
        assert bundle.offsets[name] % 4096 == 0


def test_every_truncation_is_refused_by_name(good, bad):
    data = good.read_bytes()
    for size in (0, 1, len(data) - 1, *np.random.default_rng(0).integers(len(data), size=200)):
        bad.write_bytes(data[:size])
        with pytest.raises(BundleError, match=r"bad\.lowbit is damaged"):
            open_bundle(bad)


def test_changed_bytes_are_refused_or_change_nothing(good, bad):
    data, rng, expected = np.fromfile(good, np.uint8), np.random.default_rng(1), contents(good)
    headers = [np.arange(start - 4096, start - 4000) for start in open_bundle(good).offsets.values()]
    places = [np.arange(data.size), np.arange(data.size - 500, data.size), np.concatenate(headers)]
    refused = 0
    for trial in range(900):
        changed = data.copy()
        changed[rng.choice(places[trial % 3], rng.integers(1, 4))] ^= rng.integers(1, 256, dtype=np.uint8)
        changed.tofile(bad)
        try:
            assert contents(bad) == expected
        except BundleError:
            refused += 1
    assert refused > 180


def test_a_newer_format_asks_for_an_upgrade(good, bad):
    rewrite(good, bad, lambda manifest: manifest.update(format_version=99, inputs="of a new kind"))
    with pytest.raises(BundleError, match=r"bad\.lowbit has bundle format 99.*upgrade lowbit"):
        open_bundle(bad)


def test_unknown_fields_and_members_are_ignored(good, bad):
    rewrite(good, bad, lambda manifest: manifest.update(later=1), {"later.txt": b"more"})
    assert open_bundle(bad).manifest.inputs == open_bundle(good).manifest.inputs


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(format_version=0),
        lambda m: m["members"].pop("weights.bin"),
        lambda m: m["members"]["weights.bin"].update(size_bytes=2**70),
        lambda m: m["inputs"][0].update(dtype="object"),
        lambda m: m["samples"]["x"].update(low=5, high=1),
        lambda m: m.update(samples={"other": m["samples"]["x"]}),
        lambda m: m["variables"][0].update(member="elsewhere"),
        lambda m: m["variables"][0].update(shape=[128, 320]),
        lambda m: m["variables"][0].update(group_size=0),
        lambda m: m["variables"][0].update(axes=[0, 0]),
        lambda m: m["variables"][0].update(axes=[]),
        lambda m: m["variables"][0].update(format="int3"),
        lambda m: m["variables"][1].update(format="object", shape=[64]),
    ],
)
def test_a_manifest_that_contradicts_itself(good, bad, edit):
    rewrite(good, bad, edit)
    with pytest.raises(BundleError, match="damaged"):
        open_bundle(bad)


@pytest.mark.parametrize(
    ("method", "why"), [(zipfile.ZIP_DEFLATED, "compressed"), (zipfile.ZIP_STORED, "align")]
)
def test_a_bundle_that_was_zipped_again(good, bad, method, why):
    with zipfile.ZipFile(bad, "w", method) as archive:
        for name, data in read_members(good).items():
            archive.writestr(name, data)
    with pytest.raises(BundleError, match=why):
        open_bundle(bad)


def test_a_missing_file_a_folder_and_a_damaged_report(good, bad):
    for path in (bad, bad.parent):
        with pytest.raises(BundleError, match="Cannot read the bundle"):
            open_bundle(path)
    rewrite(good, bad, members={"report.json": b"[]"})
    with pytest.raises(BundleError, match="damaged report"):
        read_report(open_bundle(bad))


def test_a_failed_write_leaves_the_old_file(good, bad):
    def chunks():
        yield b"some"
        raise OSError("full")

    bad.write_bytes(b"old")
    with pytest.raises(OSError, match="full"):
        write_bundle(bad, open_bundle(good).manifest, {"weights.bin": chunks()})
    assert [path.read_bytes() for path in bad.parent.iterdir()] == [b"old"]
