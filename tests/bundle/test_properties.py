"""Whatever is wrong inside a bundle whose checksums hold, using it works or raises one of our errors."""

import json

import numpy as np
import pytest

import lowbit
from bundle import format_1
from bundle.editing import read_members, rewrite
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.samples import make_inputs
from lowbit.bundle.variables import load_value
from lowbit.compiler.export import export_bundle
from lowbit.report.page import render_page

ODD_VALUES = [
    *(None, True, -1, 0, 1, 17, 2**31, 2**63, 10**400, -0.5, 1e308),
    *("", "x", "V", "string", "fp16", "e5m2", "float64", "weights.bin", "\0"),
    *([], [0], [1, 0, 2], [2**62, 2**62], [1] * 70, {}),
]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return format_1.write(tmp_path_factory.mktemp("good") / "good.lowbit")


def places(document):
    if isinstance(document, dict | list):
        for key in list(document) if isinstance(document, dict) else range(len(document)):
            yield document, key
            yield from places(document[key])


def spoil(document, rng):
    found = list(places(document))
    holder, key = found[rng.integers(len(found))]
    if rng.random() < 0.1:
        del holder[key]
    else:
        holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]


def read_everything(path):
    bundle = open_bundle(path)
    render_page(bundle, "title")
    for spec in bundle.manifest.variables:
        load_value(spec, bundle.member(spec.member))
    if bundle.manifest.samples:
        make_inputs(bundle.manifest.inputs, bundle.manifest.samples)


def is_refused(use, *arguments):
    try:
        use(*arguments)
    except lowbit.LowbitError:
        return True
    return False


def test_any_field_of_the_manifest(good, tmp_path):
    rng, bad = np.random.default_rng(0), tmp_path / "bad.lowbit"
    refused = [is_refused(read_everything, rewrite(good, bad, lambda m: spoil(m, rng))) for _ in range(1000)]
    assert 0.5 < np.mean(refused) < 1


def test_any_field_of_the_report(good, tmp_path):
    rng, refused = np.random.default_rng(1), []
    for _ in range(400):
        spoil(report := json.loads(format_1.REPORT), rng)
        bad = rewrite(good, tmp_path / "bad.lowbit", members={"report.json": json.dumps(report).encode()})
        refused.append(is_refused(read_everything, bad))
    assert 0.5 < np.mean(refused) < 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("member", "changes", "trials"), [("graph.onnx", 1, 300), ("weights.bin", 200, 30)])
def test_any_byte_of_the_graph_or_weights(good, tmp_path, member, changes, trials):
    rng, manifest, refused = np.random.default_rng(2), open_bundle(good).manifest, []
    feeds = make_inputs(manifest.inputs, manifest.samples)
    for _ in range(trials):
        data = np.frombuffer(read_members(good)[member], np.uint8).copy()
        data[rng.integers(data.size, size=changes)] ^= 1 << rng.integers(8, size=changes, dtype=np.uint8)
        bad = rewrite(good, tmp_path / "bad.lowbit", members={member: data.tobytes()})
        refused.append(is_refused(lambda path: lowbit.Runner(path).run(feeds), bad))
        is_refused(export_bundle, open_bundle(bad), tmp_path / "out.onnx")
    assert np.mean(refused) > 0.5 if member == "graph.onnx" else not any(refused)
