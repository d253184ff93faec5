"""The bundles that each release compiled still open, and give that release's answers."""

import json

import lowbit
from compatibility.comparing import assert_includes, assert_same_answers
from compatibility.surface import output_of, stock_answers


def bundles(release):
    return [(release.folder / "bundles" / f"{name}.lowbit", then) for name, then in release.bundles.items()]


def test_they_give_the_same_answers(release):
    for path, then in bundles(release):
        assert_same_answers(lowbit.Runner(path).run(release.inputs), then["answers"], path.name)


def test_inspect_shows_the_same_signature_and_report(release, tmp_path):
    page = tmp_path / "report.html"
    for path, then in bundles(release):
        assert_includes(json.loads(output_of("inspect", path, "--json")), then["description"], path.name)
        text = output_of("inspect", path, "--html", page)
        for output in then["description"]["outputs"]:
            assert output["name"] in text
            assert output["name"] in page.read_text()


def test_their_exports_give_the_same_answers(release, tmp_path):
    for path, then in bundles(release):
        exported = tmp_path / f"{path.stem}.onnx"
        output_of("export", path, "-o", exported)
        assert_same_answers(stock_answers(exported, release.inputs), then["exported_answers"], path.name)
