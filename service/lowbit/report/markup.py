"""Elements, tables and charts for a page without scripts. Strings always go in as text, never as markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from lowbit.report.text import printable

Content = Element | str


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    shown: str
    """The value in words."""
    colour: str
    """A class of the style sheet."""


def element(tag: str, *children: Content, **attributes: str) -> Element:
    """``tag`` may carry classes, as in ``p.note``."""
    name, *classes = tag.split(".")
    made = Element(name, {key: printable(value) for key, value in attributes.items()})
    if classes:
        made.set("class", " ".join(classes))
    for child in children:
        if not isinstance(child, str):
            made.append(child)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + printable(child)
        else:
            made.text = (made.text or "") + printable(child)
    return made


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]], numbers: range = range(0)) -> Element:
    """``numbers`` are the columns to align on the right. Narrow screens show each cell under its label."""

    def cell(tag: str, column: int, content: Content) -> Element:
        return element(tag + ".number" * (column in numbers), content, **{"data-label": headings[column]})

    def row(tag: str, cells: Sequence[Content]) -> Element:
        return element("tr", *(cell(tag, column, content) for column, content in enumerate(cells)))

    body = element("tbody", *(row("td", cells) for cells in rows))
    return element("div.scrolls", element("table", element("thead", row("th", headings)), body))


def ranking(bars: Sequence[Bar]) -> Element:
    """A labelled row for each bar."""
    rows = [(element("span.label", element("bdi", x.label), title=x.label), [x], x.shown) for x in bars]
    return _bar_chart("div.rows", rows)


def stacks(rows: Sequence[tuple[str, Sequence[Bar], str]]) -> Element:
    """Rows of a label, bars laid end to end, and a total in words. All share one scale."""
    return _bar_chart("div.rows.stacks", [(element("span", x), bars, total) for x, bars, total in rows])


def _bar_chart(tag: str, rows: Sequence[tuple[Element, Sequence[Bar], str]]) -> Element:
    full, chart = max(sum(bar.value for bar in bars) for _, bars, _ in rows), element(tag)
    for label, bars, total in rows:
        track = element("span.track", *(_mark(bar, "width", full) for bar in bars))
        chart.extend([label, track, element("span.number", total)])
    return chart


def profile(bars: Sequence[Bar]) -> Element:
    """A column for each layer, in order, under a line at the largest value."""
    tallest = max(bars, key=lambda bar: bar.value)
    return element(
        "div.profile",
        element("small", tallest.shown),
        element("div.columns", *(_mark(bar, "height", tallest.value) for bar in bars)),
        element("div.axis", element("small", "first layer"), element("small", "last layer")),
    )


def _mark(bar: Bar, extent: str, full: float) -> Element:
    share = bar.value / full if full > 0 else 0
    return element(f"i.{bar.colour}", style=f"{extent}:{share:.2%}", title=f"{bar.label}: {bar.shown}")
