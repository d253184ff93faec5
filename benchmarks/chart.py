"""A bar chart of speed-ups as a self-contained SVG, with one panel for each workload."""

from collections.abc import Mapping
from html import escape

_LABEL_PX, _PANEL_PX, _BAR_PX, _ROW_PX, _TOP_PX = 170, 300, 245, 22, 62


def speedup_chart(title: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """Every panel has the same names and the same scale. lowbit's bars are blue; a line marks 1."""
    names = list(next(iter(panels.values())))
    unit_px = _BAR_PX / max(1, *(ratio for panel in panels.values() for ratio in panel.values()))
    width, bottom = _LABEL_PX + _PANEL_PX * len(panels), _TOP_PX + _ROW_PX * len(names)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 10}" '
        f'viewBox="0 0 {width} {bottom + 10}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    tops = {name: _TOP_PX + row * _ROW_PX for row, name in enumerate(names)}
    for name, top in tops.items():
        parts.append(f'<text x="{_LABEL_PX - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>')
    for column, (heading, panel) in enumerate(panels.items()):
        left = _LABEL_PX + column * _PANEL_PX
        parts.append(f'<text x="{left}" y="{_TOP_PX - 10}" font-weight="bold">{escape(heading)}</text>')
        for name, ratio in panel.items():
            top, colour = tops[name], "#0969da" if name.startswith("lowbit") else "#afb8c1"
            label_x = left + max(ratio, 1) * unit_px + 5
            parts += [
                f'<rect x="{left}" y="{top}" width="{ratio * unit_px:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{label_x:.1f}" y="{top + 13}">{ratio:.2f}</text>',
            ]
        line = f"M{left + unit_px:.1f} {_TOP_PX - 3}V{bottom}"
        parts.append(f'<path d="{line}" stroke="#1f2328" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>\n"])
