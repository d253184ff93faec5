"""The manual's code runs and its links resolve."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from typer.main import get_command

from docs.pages import PAGES, REFERENCE, ROOT, anchors, links, name_of, steps
from docs.reader import follow
from lowbit.cli.main import app


@pytest.mark.parametrize("page", [page for page in REFERENCE if any(steps(page))], ids=name_of)
def test_the_code_runs(server, page):
    assert not any(step.needs_hub for step in steps(page)), "only a guide's code may need the hub"
    follow(page, steps(page), server.address)


def broken_links(page):
    for link in links(page):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (
            parts.fragment and target.suffix == ".md" and unquote(parts.fragment) not in anchors(target)
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_make_targets_exist(page):
    rules = re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:`|^)make ([a-z-]+) *(?:`|$|#|[A-Z]+=)", page.read_text("utf-8"), re.MULTILINE)
    assert set(named) <= set(" ".join(rules).split())


def flags_of(command):
    own = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def test_the_manual_names_every_option_and_no_others():
    root = get_command(app)
    others = ("from-graphcore.md", "benchmarks.md", "architecture.md", "CHANGELOG.md")
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name not in others)
    named = set(re.findall(r"`(--[a-z0-9-]+)", text))
    assert named - flags_of(root) == {"--stop-timeout", "--shape", "--input-data"}  # of other programs
    assert (flags_of(root.commands["compile"]) | flags_of(root.commands["serve"])) - named == {"--output"}


def test_the_checks_find_faults(server, tmp_path):
    page = tmp_path / "page.md"

    def run(text):
        page.write_text(text)
        follow(page, steps(page), server.address)

    run("<!-- not run: a reason -->\n```python\n1 / 0\n```")
    with pytest.raises(ZeroDivisionError):
        run("<!-- not run: a reason -->\n```sh\nls\n```\n```python\n1 / 0\n```")
    with pytest.raises(AssertionError, match="invalid_input"):
        run("```sh\nls  # it's skipped\ncurl localhost:8000/v2/models/m/infer \\\n -d '{\n}'\n```")
    with pytest.raises(AssertionError, match=r"absent\.lowbit"):
        run("- A list:\n\n  ```sh\n  lowbit inspect absent.lowbit\n  ```")
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) ![3](absent.svg)")
    assert list(broken_links(page)) == ["page.md#d", "absent.svg"]


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|c|h))`", page))
    assert len(named) > 25
    assert [name for name in named if not (ROOT / "service/lowbit" / name).exists()] == []
