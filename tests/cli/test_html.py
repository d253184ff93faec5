"""The page is read here by a parser that shares nothing with what wrote it."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowbit
from support.models import normal, parse, rename, two_layers


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def bars(self, name, extent):
        """The share of the chart that each of a layer's bars takes."""
        styles = (each["style"] for _, each in self.tags if each.get("title", "").startswith(f"{name}: "))
        return [float(style.split(":")[1].rstrip("%")) / 100 for style in styles if extent in style]


@pytest.mark.parametrize("calibration", [None, {"x": normal(64, 64)}])
def test_the_charts_show_the_report(cli, calibration):
    report = lowbit.compile("model.onnx", "m.lowbit", precision="int4", calibration=calibration)
    cli("inspect m.lowbit --html new/report.html")
    page = Page("new/report.html")
    sizes = np.array([layer.stored_bytes for layer in report.layers])
    errors = np.array([x.output_error if calibration else x.relative_error for x in report.layers])
    for layer, size, error in zip(report.layers, sizes / sizes.max(), errors / errors.max(), strict=True):
        assert page.bars(layer.name, "width") == pytest.approx([size, error], abs=1e-4)
        assert page.bars(layer.name, "height") == pytest.approx([error], abs=1e-4)
    assert f"{report.outputs[0].relative_error:.3g}" in page.texts
    assert ("SYNTHETIC" in "".join(page.texts)) == (calibration is None)


def test_names_stay_text_and_nothing_is_loaded(cli):
    names = {"W1": '"><script>alert(1)</script>', "W2": "<img src=x>&amp;é", "y": "</td><b>", "x": "<!--"}
    onnx.save(rename(two_layers(), names), "model.onnx")
    cli("compile model.onnx -o <i>.lowbit --keep <img*")
    cli("inspect <i>.lowbit --html report.html")
    page = Page()
    assert {*names.values(), "<i>.lowbit"} <= set(page.texts)
    assert not {"script", "img", "b"} & {tag for tag, _ in page.tags}
    assert [each[key] for _, each in page.tags for key in ("src", "href") if key in each] == ["data:,"]


def test_a_model_without_weights(cli):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "model.onnx")
    cli("compile model.onnx -o m.lowbit")
    cli("inspect m.lowbit --html report.html")
    assert "Nothing was compressed: the model has no weights." in Page().texts


@pytest.mark.parametrize("command", ["inspect m.lowbit --html", "export m.lowbit -o"])
@pytest.mark.parametrize(
    ("target", "phrase"),
    [("m.lowbit", "the bundle itself"), (".", "a folder"), ("m.lowbit/x", "Cannot write")],
)
def test_a_bad_target_loses_nothing(cli, command, target, phrase):
    cli("compile model.onnx -o m.lowbit")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert phrase in cli(f"{command} {target}", succeeds=False).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
