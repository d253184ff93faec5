"""The README and the guides work as written.

The quick tests use this environment, and leave out the hub and installing. The slow ones leave out nothing.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from docs.pages import GUIDES, ROOT, Step, name_of, steps
from docs.terminal import type_into_shell

PROGRAMS = Path(sys.executable).parent
PRINTED = {
    "README.md": ['"embedding":[', '"results":[{"index":1,'],
    "embeddings.md": ["\nParis is the capital of France.\n", "distinct samples"],
    "image-classifier.md": ['"labels":[{"label":', "\ncat.jpg ", "held-back calibration samples"],
    "onnx-model.md": ["on 500 distinct samples", '"model_name":"demo"'],
    "production.md": [
        '"version":"2","state":"READY","reason":"","default":false',
        '"default_version":"2","pinned":true',
        'lowbit_default_version{model="demo"} 1.0',
    ],
    "grpc.md": ["[[[[3. 3.]"],
}


def assert_shows_what_it_promises(page, printed):
    assert [phrase for phrase in PRINTED[page.name] if phrase not in printed] == [], printed[-4000:]


def add_the_readers_files(folder):
    """The guides ask for sentences.txt, and for photos of which one is cat.jpg."""
    lines = (ROOT / "LICENSE").read_text().splitlines()
    (folder / "sentences.txt").write_text("\n".join(lines))
    (folder / "photos").mkdir()
    rng = np.random.default_rng(0)
    for name in ("cat", *range(23)):
        blotches = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
        blotches.resize((320, 240), Image.Resampling.BICUBIC).save(folder / f"photos/{name}.jpg")


@pytest.mark.parametrize(
    "page", [page for page in GUIDES if not any(step.needs_hub for step in steps(page))], ids=name_of
)
def test_a_guide_without_the_hub_works(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    typed = [step for step in steps(page) if not step.code.startswith("pip install")]
    assert_shows_what_it_promises(page, type_into_shell(typed, tmp_path, PROGRAMS))


@pytest.mark.parametrize(
    ("language", "code", "cause"),
    [
        ("sh", "cat absent && true", "absent"),
        ("sh", "curl localhost:8000", "curl: \\(7\\)"),
        ("sh", "lowbit serve absent.lowbit", "Cannot read absent.lowbit"),
        ("python", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_failing_step_fails_the_guide(language, code, cause, tmp_path):
    with pytest.raises(AssertionError, match=cause):
        type_into_shell([Step(language, code, 1, False), Step("sh", "true", 2, False)], tmp_path, PROGRAMS)


def installing_steps():
    """Those of the README's first block."""
    readme = list(steps(ROOT / "README.md"))
    return [step for step in readme if step.line == readme[0].line]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the last commit, with lowbit installed as the README says."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    add_the_readers_files(folder)
    type_into_shell(installing_steps(), folder, PROGRAMS)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_works_in_a_fresh_clone(page, clone):
    typed = [step for step in steps(page) if step not in installing_steps()]
    assert_shows_what_it_promises(page, type_into_shell(typed, clone, clone / ".venv/bin"))
