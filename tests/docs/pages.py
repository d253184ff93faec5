"""Reads the manual: its pages, their links and anchors, and the code in them that must run."""

import itertools
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "examples/README.md",
    ROOT / "clients/python/README.md",
]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/grpc.md"]
"""Pages that start their own servers. Every command on them runs."""
REFERENCE = [page for page in PAGES if page not in GUIDES]
"""Pages that assume a server. Their Python, and their commands that ``_RUNS`` matches, run against one."""

_RUNS = re.compile(r"(curl|lowbit (compile|inspect|eval|bench|export|example))\b")
_EXCUSED = re.compile(r"<!-- not run: \S.*-->", re.DOTALL)
_NEEDS_HUB = re.compile(r"hf://|hf_hub_download|from_pretrained")


@dataclass
class Step:
    """A Python block, or one shell command. ``line`` is that of the block's opening fence."""

    language: str
    code: str
    line: int
    needs_hub: bool


def name_of(page):
    return str(page.relative_to(ROOT))


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def steps(page):
    tokens = _tokens(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type != "fence" or (before and _EXCUSED.match(before.content)):
            continue
        place = token.map[0] + 1, bool(_NEEDS_HUB.search(token.content))
        if token.info in ("python", "py"):
            yield Step("python", token.content, *place)
        elif token.info in ("sh", "bash", "shell"):
            commands = _commands(token.content)
            yield from (Step("sh", each, *place) for each in commands if page in GUIDES or _RUNS.match(each))


def _commands(script):
    """A command goes on over a backslash, and inside quotes."""
    command = ""
    for line in script.splitlines():
        command += line
        try:
            shlex.split(command, comments=True)
        except ValueError:
            command += "\n"
        else:
            yield command.strip()
            command = ""
    assert not command, f"a quote is never closed in: {command}"


def links(page):
    for token in _tokens(page):
        for part in (token, *(token.children or ())):
            if part.type in ("link_open", "image"):
                yield part.attrs.get("href", part.attrs.get("src"))
            elif part.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:href|src|srcset)="(.*?)"', part.content)


def anchors(page):
    """Those that GitHub makes of the headings."""
    tokens, seen = _tokens(page), Counter()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1
