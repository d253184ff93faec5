"""Speed against accuracy as a self-contained SVG, with one panel for each model."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.engines.results import Row, Run

_COLOURS = {"lowbit": "#0969da", "ONNX Runtime": "#57606a", "OpenVINO": "#bc4c00"}
_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT, _TOP = 2, 460, 310, 64
_LEFT, _WIDTH, _HEIGHT = 50, 330, 230
_DECADES = 4  # Errors run from 1 on the left to 1e-4, or less, on the right.
_LETTER_WIDTH, _LINE_HEIGHT = 6, 12

_Box = tuple[float, float, float]
"""The left, right and middle height of a line of text or a dot."""


def speed_against_accuracy(title: str, runs: Sequence[Run]) -> str:
    width, height = _COLUMNS * _PANEL_WIDTH, _TOP + math.ceil(len(runs) / _COLUMNS) * _PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, title, 'font-size="15" font-weight="bold"'),
        _text(400, 44, "Higher is faster, and further right is more accurate."),
    ]
    for index, (family, colour) in enumerate(_COLOURS.items()):
        parts += [_dot(18 + 120 * index, 40, colour), _text(28 + 120 * index, 44, family)]
    for index, run in enumerate(runs):
        x, y = index % _COLUMNS * _PANEL_WIDTH + _LEFT, _TOP + index // _COLUMNS * _PANEL_HEIGHT + 26
        parts += [f'<g transform="translate({x} {y})">', *_panel(run), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(run: Run) -> Iterator[str]:
    workload = next(iter(run.rows[0].speedups))
    top = math.ceil(1.05 * max(row.speedups[workload] for row in run.rows))
    yield _text(0, -10, f"{run.title}, {workload}", 'font-size="13" font-weight="bold"')
    for speedup in range(0, top + 1, math.ceil(top / 8)):
        y = _HEIGHT * (1 - speedup / top)
        yield f'<path d="M0 {y:.1f}H{_WIDTH}" stroke="#d8dee4"/>'
        yield _text(-8, y + 4, str(speedup), 'text-anchor="end"')
    for decade in range(_DECADES + 1):
        label = f"{10**-decade:g}" + (" or less" if decade == _DECADES else "")
        yield _text(_WIDTH * decade / _DECADES, _HEIGHT + 16, label, 'text-anchor="middle"')
    yield _text(_WIDTH / 2, _HEIGHT + 32, "Relative error against fp32", 'text-anchor="middle"')
    sideways = 'text-anchor="middle" transform="rotate(-90)"'
    yield _text(-_HEIGHT / 2, -30, "Speed-up over ONNX Runtime fp32", sideways)

    points = [(_error_x(row), _HEIGHT * (1 - row.speedups[workload] / top), row) for row in run.rows]
    taken = [(x - 4, x + 4, y) for x, y, _ in points]
    for x, y, row in points:
        family = next(family for family in _COLOURS if row.engine.startswith(family))
        label = row.engine.removeprefix(f"{family} ")
        taken.append(_free_place(x, y, len(label) * _LETTER_WIDTH, taken))
        yield _dot(x, y, _COLOURS[family])
        yield _text(taken[-1][0], taken[-1][2] + 4, label, f'fill="{_COLOURS[family]}"')


def _error_x(row: Row) -> float:
    return -_WIDTH / _DECADES * math.log10(min(max(row.relative_error, 10**-_DECADES), 1))


def _free_place(x: float, y: float, width: float, taken: Sequence[_Box]) -> _Box:
    """The nearest place for a dot's label that covers nothing else."""
    places = [
        (left, left + width, y + lines * _LINE_HEIGHT)
        for lines in (0, -0.5, 0.5, -1, 1, -2, 2)
        for left in (x + 7, x - 7 - width)
        if left > 0
    ]

    def is_free(box: _Box) -> bool:
        return all(box[1] <= a or box[0] >= b or abs(box[2] - at) >= _LINE_HEIGHT - 2 for a, b, at in taken)

    return next(filter(is_free, places), places[0])


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>'
