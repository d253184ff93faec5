"""The speed that ``lowbit compile`` prints. No test here depends on how long anything takes."""

import re
from pathlib import Path

import onnx
import pytest

import lowbit
from lowbit.cli.benchmarking.speed import describe_speed
from lowbit.runtime.cpu import cpu_name
from support.models import normal, parse


@pytest.mark.parametrize("options", ["", "--variable W1", "--input-shape x=3,64"])
def test_the_report_names_the_ratio_the_shape_and_the_cpu(cli, options):
    line = cli(f"compile model.onnx -o m.lowbit --precision int8 {options}").out.splitlines()[-1]
    assert float(re.match(r"Speed: (\S+) times the speed of the source", line)[1]) > 0
    assert f"x [{3 if 'shape' in options else 1}, 64]" in line
    assert cpu_name() in line


def test_timing_leaves_no_trace_in_the_bundle(cli):
    cli("compile model.onnx -o timed.lowbit --precision int8")
    lowbit.compile("model.onnx", "untimed.lowbit", precision="int8")
    assert Path("timed.lowbit").read_bytes() == Path("untimed.lowbit").read_bytes()


def test_the_source_gets_its_own_input_types(cli):
    model = parse("g (int64[n] ids) => (float[n, 32] y) { y = Gather(W, ids) }", W=normal(50, 32))
    onnx.save(model, "model.onnx")
    assert "times the speed" in cli("compile model.onnx -o m.lowbit --pass int64_to_int32").out
    assert lowbit.Runner("m.lowbit").inputs[0].dtype == "int32"


def test_what_cannot_be_timed_still_compiles_and_says_why(cli):
    text = "g (float[n] x) => (float[] y) { s = Constant<value_ints=[7, 11]>()  y = Reshape(x, s) }"
    onnx.save(parse(text), "odd.onnx")
    assert "Speed: not measured, because no synthetic input" in cli("compile odd.onnx -o m.lowbit").out
    cli("compile model.onnx -o m.lowbit")
    assert "--baseline model.onnx" in describe_speed(Path("m.lowbit"), "model.onnx", 2**30 + 1)
    assert "not measured. Cannot read the model" in describe_speed(Path("m.lowbit"), "gone.onnx", 1)
