"""A bundle's report as one HTML page, which has no scripts and loads nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import cycle
from xml.etree.ElementTree import Element, SubElement, tostring

from lowbit.bundle.reader import Bundle
from lowbit.formats.registry import FORMATS, PRECISIONS
from lowbit.report import text
from lowbit.report.data import LayerReport, Report, read_report
from lowbit.report.markup import Bar, element, profile, ranking, stacks, table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_RANKED_LAYERS = 10
_REST = "graph, small tensors and padding"
_COLOURS = {_REST: "rest", **{each.name: each.precision for each in FORMATS}}
_PALETTE = ("#3b82f6", "#10a37f", "#b57bee", "#e0568a", "#0ea5b7")  # For the precisions, narrowest first.


def render_page(bundle: Bundle, title: str) -> str:
    report = read_report(bundle)
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("link", rel="icon", href="data:,"),
        element("title", f"{title}: lowbit report"),
    )
    colours = (f".{name} {{ background: {rgb}; }}\n" for name, rgb in zip(PRECISIONS[:-1], cycle(_PALETTE)))
    style = (resources.files("lowbit.report") / "page.css").read_text()
    SubElement(head, "style").text = style + "".join(colours)
    body = element(
        "body",
        element("h1", title),
        _headline(report),
        element("p" if report.measured_on == "calibration" else "p.warning", text.describe_evidence(report)),
        *(element("p.warning", note) for note in report.notes),
        *_outputs(report),
        element("div.pair", _bytes(report), _errors(report.layers)),
        *_layers(report.layers),
        _section(
            "Inputs, outputs and variables", table(text.TENSOR_HEADINGS, text.tensor_rows(bundle.manifest))
        ),
        element("footer", f"{text.describe_bundle(bundle)} Passes: {', '.join(report.passes) or 'none'}."),
    )
    return "<!doctype html>\n" + tostring(element("html", head, body, lang="en"), "unicode", method="html")


def _section(heading: str, *parts: Element) -> Element:
    return element("section", element("h2", heading), *parts)


def _headline(report: Report) -> Element:
    errors = [each.relative_error for each in report.outputs if each.relative_error is not None]
    worst = None if any(each.problem for each in report.outputs) else max(errors, default=None)
    tiles = {
        "Precision": report.label,
        "Bundle": text.readable_bytes(report.bundle_bytes),
        "Of the source's size": text.percent(report.bundle_bytes / max(report.source_bytes, 1)),
        "Worst relative error": text.figure(worst),
    }
    return element("dl", *(element("div", element("dt", k), element("dd", v)) for k, v in tiles.items()))


def _outputs(report: Report) -> Iterator[Element]:
    if report.outputs:
        yield _section(
            "Outputs", table(text.OUTPUT_HEADINGS, map(text.output_cells, report.outputs), range(1, 5))
        )


def _bar(label: str, format_name: str, value: float, shown: str) -> Bar:
    return Bar(label, value, shown, _COLOURS.get(format_name, "plain"))


def _bytes(report: Report) -> Element:
    before, after = Counter[str](), Counter[str]()
    for layer in report.layers:
        before[layer.format] += layer.source_bytes
        after[layer.format] += layer.stored_bytes
    rows = []
    totals = {"Source": (before, report.source_bytes), "Bundle": (after, report.bundle_bytes)}
    for label, (sizes, total) in totals.items():
        sizes[_REST] = max(0, total - sizes.total())
        bars = [_bar(name, name, size, text.readable_bytes(size)) for name, size in sizes.items()]
        rows.append((label, bars, text.readable_bytes(total)))
    keys = (element("span", element(f"i.{bar.colour}"), f"{bar.label} {bar.shown}") for bar in rows[-1][1])
    bars = [
        _bar(x.name, x.format, x.stored_bytes, text.readable_bytes(x.stored_bytes)) for x in report.layers
    ]
    return _section(
        "Where the bytes are", stacks(rows), element("p.legend", *keys), *_largest("Largest layers", bars)
    )


def _errors(layers: Sequence[LayerReport]) -> Element:
    if any(layer.output_error is not None for layer in layers):
        meaning = "Relative error of each layer's own output, on the calibration samples, where measured."
        errors = [layer.output_error for layer in layers]
    else:
        meaning = "Relative error of each layer's weights."
        errors = [layer.relative_error for layer in layers]
    if not any(errors):
        return _section("Where the error is", element("p.quiet", "Every weight is stored exactly."))
    bars = [
        _bar(x.name, x.format, error or 0, text.figure(error))
        for x, error in zip(layers, errors, strict=True)
    ]
    return _section(
        "Where the error is", profile(bars), element("p.quiet", meaning), *_largest("Largest errors", bars)
    )


def _largest(heading: str, bars: Sequence[Bar]) -> Iterator[Element]:
    if ranked := sorted((bar for bar in bars if bar.value > 0), key=lambda bar: -bar.value):
        yield from (element("h3", heading), ranking(ranked[:_RANKED_LAYERS]))


def _layers(layers: Sequence[LayerReport]) -> Iterator[Element]:
    if with_reasons := [(layer.name, layer.format, layer.reason) for layer in layers if layer.reason]:
        yield _section(text.EXCEPTIONS_HEADING, table(("Layer", "Format", "Why"), with_reasons))
    if layers:
        yield _section("Layers", table(text.LAYER_HEADINGS, map(text.layer_cells, layers), range(4, 7)))
