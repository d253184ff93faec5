"""The engine benchmark's cache and pages, on a tiny model. Nothing here depends on how long a run takes."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from support.models import normal, parse

pytestmark = pytest.mark.slow

_NETWORK = """g (float[n, 3, 224, 224] pixel_values) => (float[n, 32] y) {
    features = Conv<strides=[8, 8]>(pixel_values, W)  mean = GlobalAveragePool(features)  y = Flatten(mean)
}"""
_PUBLISH = """import sys, pathlib
from benchmarks.engines import pages, results
root = pathlib.Path(sys.argv[1])
def run(title, ours):
    speeds = {"ONNX Runtime fp32": 1, "lowbit int8": ours, "OpenVINO int8": 2, "ONNX Runtime int8": 1.5}
    rows = [results.Row(k, {"1 image": x}, {"1 image": 1 / x}, "99%", 0.01, 10) for k, x in speeds.items()]
    return results.Run(title, "Agrees", "A method.", rows)
for kind, case, ours in (("a", "vit", 9), ("b", "vit", 4), ("a", "resnet50", 5), ("a", "vit", 3)):
    results.cpu_kind = lambda: kind
    results.store(case, run(case, ours), f"CPU <{kind}>", root / "measured")
pages.write_pages(results.read_all(root / "measured"), root / "docs/benchmarks.md")
"""


def python(*arguments, succeeds=True):
    """In a process of its own, since the benchmarks silence logging."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done


def test_timing_prepares_nothing_and_a_changed_model_is_prepared_again(tmp_path):
    def engines(step, **options):
        paths = ("--models", tmp_path, "--work", tmp_path / "work")
        choices = ("--cases", "resnet50", "--precisions", "int8", "--rounds", 1)
        return python("-m", "benchmarks.engines", step, *paths, *choices, **options)

    onnx.save(parse(_NETWORK, W=normal(32, 3, 8, 8)), tmp_path / "resnet50.onnx")
    assert "is not prepared" in engines("time", succeeds=False).stderr
    assert engines("prepare").stderr.count("converting") == 3
    assert "converting" not in engines("prepare").stderr
    rows = [line.split("|")[1:] for line in engines("time").stdout.splitlines() if line.startswith("|")]
    errors = {row[0].strip(): float(row[3]) for row in rows[2:]}
    assert errors["ONNX Runtime fp32"] == 0 < errors["lowbit int8"] < 0.03
    onnx.save(parse(_NETWORK, W=normal(32, 3, 8, 8, seed=1)), tmp_path / "resnet50.onnx")
    assert engines("prepare").stderr.count("converting") == 3


def test_each_cpu_keeps_its_latest_figures_beside_the_fastest_peer(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/benchmarks.md"):
        (tmp_path / page).write_text("<!-- engines -->\n<!-- /engines -->\n")
    python("-c", _PUBLISH, tmp_path)
    lines = (tmp_path / "README.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "1 image" in line]
    assert rows == [
        [f"{case}, 1 image", f"{ours}.00 (99%)", "2.00 (99%), OpenVINO int8"]
        for case, ours in (("resnet50", 5), ("vit", 3), ("vit", 4))
    ]
    for kind in "ab":
        assert (
            f"CPU <{kind}>" in ElementTree.parse(tmp_path / f"docs/benchmarks-{kind}.svg").getroot()[0].text
        )
