import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import lowbit
from support.models import assert_same, normal, parse, stock
from support.repositories import embedder


def test_compile_prints_size_error_and_what_was_left(cli):
    result = cli("compile model.onnx -o new/m.lowbit --precision int4 --keep W2")
    for phrase in ("new/m.lowbit: int4", "->", "Relative error", "SYNTHETIC", "--keep names it"):
        assert phrase in result.out
    assert "Compressing weights" in result.err
    assert "budget" not in result.err
    *stored, _, speed = result.out.splitlines()  # A time would change the digest, so no bundle holds one.
    assert "on one thread of" in speed
    assert cli("inspect new/m.lowbit").out.splitlines()[: len(stored)] == stored


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--precision int4 --group-size 32 --exact", {"precision": "int4", "group_size": 32, "exact": True}),
        (
            "--precision fp8 --fp8-format float8_152 --activations fp8",
            {"precision": "fp8", "fp8_format": "e5m2fnuz", "activations": "fp8"},
        ),
        ("--variable b --variable W1=remote", {"variable": {"b": "sharded", "W1": "remote"}}),
        (
            "--input-shape x=2,64 --pass int64_to_int32 --skip-pass tie_weights",
            {"input_shape": {"x": [2, 64]}, "passes": "int64_to_int32", "skip_pass": "tie_weights"},
        ),
    ],
)
def test_flags_are_the_python_keywords(cli, flags, options):
    cli(f"compile model.onnx -o a.lowbit {flags}")
    lowbit.compile("model.onnx", "b.lowbit", **options)
    assert Path("a.lowbit").read_bytes() == Path("b.lowbit").read_bytes()


def test_inspect_json(cli):
    cli("compile model.onnx -o m.lowbit --variable b")
    shown = json.loads(cli("inspect m.lowbit --json").out)
    assert shown["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 64]}]
    assert shown["variables"] == [{"name": "b", "format": "float32", "shape": [128], "placement": "sharded"}]
    assert shown["report"]["bundle_bytes"] == Path("m.lowbit").stat().st_size
    assert shown["batchable"]
    assert shown["token_axes"] is shown["task"] is None


def test_inspect_json_shows_the_task_and_that_sequences_are_packed(cli, tmp_path):
    lowbit.compile(embedder(tmp_path / "source").folder, "m.lowbit", calibration="none")
    shown = json.loads(cli("inspect m.lowbit --json").out)
    assert (shown["task"]["kind"], shown["token_axes"]) == ("embed", {"embedding": []})


def test_export(cli):
    cli("compile model.onnx -o m.lowbit --variable W1 --exact")
    assert "['W1'] became constants" in cli("export m.lowbit -o new/out.onnx").out
    feeds = {"x": normal(3, 64)}
    assert_same(stock("new/out.onnx", feeds), lowbit.Runner("m.lowbit").run(feeds), 1e-6)


def test_names_stay_text_on_a_terminal(cli):
    model = parse("g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, W) }", W=normal(64, 32))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "[/bold]:smile:\x1b[2J"
    onnx.save(model, "model.onnx")
    cli("compile model.onnx -o m.lowbit")
    out = cli("inspect m.lowbit").out
    assert "[/bold]:smile:\\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("compile absent.onnx -o m.lowbit", "Cannot read the model absent.onnx"),
        ("compile . -o m.lowbit", "has no config.json"),
        ("compile model.onnx", "--output"),
        ("compile model.onnx -o .", "is a folder"),
        ("compile model.onnx -o model.onnx/m.lowbit", "Cannot make the folder"),
        (f"compile model.onnx -o {'long' * 100}", "too long"),
        ("compile model.onnx -o m.lowbit --precision int3", "--precision is 'int3'; choose from int4"),
        ("compile model.onnx -o m.lowbit --max-error 0.1", "error: --max-error needs calibration data"),
        ("compile model.onnx -o m.lowbit --input-shape z=1", "error: --input-shape names 'z'"),
        ("compile model.onnx -o m.lowbit --keep max_error", "error: --keep 'max_error' matches no node"),
        ("compile model.onnx -o m.lowbit --variable b=x", "error: --variable 'b': the placement is 'x'"),
        ("compile model.onnx -o m.lowbit --pooling cls", "error: --pooling needs the model's tokenizer"),
        ("eval m.lowbit --source model.onnx --data x.npz --min-cosine 2", "error: --min-cosine is 2.0"),
        ("compile model.onnx -o m.lowbit --group-size many", "--group-size"),
        ("inspect absent.lowbit", "Cannot read the bundle"),
        ("inspect model.onnx", "not a lowbit bundle"),
        ("export model.onnx -o out.onnx", "not a lowbit bundle"),
        ("serve --port http", "'http' is not a port"),
        ("serve hf://model", "write hf://OWNER/REPO"),
        ("serve https://localhost/owner/model", "write hf://OWNER/REPO"),
        ("example nothing -o m.lowbit", "nothing"),
    ],
    ids=lambda text: text[:50],
)
def test_errors_name_the_cause_and_write_nothing(cli, line, phrase):
    assert phrase in cli(line, succeeds=False).err
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


def test_a_hub_name_without_its_prefix_gets_a_hint(cli):
    assert "hf://OWNER/REPO" in cli("serve owner/model", succeeds=False).err
    assert "hf://OWNER/REPO" in cli("compile owner/model -o m.lowbit", succeeds=False).err


def test_the_list_of_commands_cuts_no_summary_short(cli):
    assert not any(line.endswith("...") for line in cli("--help").out.splitlines()[1:])
    assert not any(line.endswith("...") for line in cli("example --help").out.splitlines()[1:])


def test_a_real_process_fails_with_one_line(tmp_path):
    command = [sys.executable, "-m", "lowbit", "inspect", tmp_path / "absent.lowbit"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: Cannot read")


def test_version(cli):
    assert cli("--version").out.startswith("lowbit 0.")
