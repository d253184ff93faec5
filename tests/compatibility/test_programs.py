"""The names that each release documented still exist, and accept what they did. New ones may join them."""

import ast
import shutil
import subprocess
from pathlib import Path

import pytest

import lowbit
from compatibility import surface
from lowbit_client import Client
from support.server import LOWBIT, Server, environment

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


@pytest.fixture
def then(release):
    return release.programs


@pytest.fixture(scope="module")
def bundle(release):
    return shutil.copy(release.folder / "bundles/fp16.lowbit", release.folder / "m.lowbit")


@pytest.fixture(scope="module")
def server(release, bundle):
    """Started with every flag of ``lowbit serve`` but ``--jobs-db``."""
    arguments = surface.as_arguments(release.programs["serve_options"])
    with Server(release.folder / "by-flags", bundle, *arguments) as server:
        yield server


def assert_accepts_the_same_calls(now, then, where):
    """A keyword may have moved into ``**keywords``. A new parameter needs a default."""
    named = {each["name"]: each for each in now if each["kind"] in NAMED}
    positional = [each for each in now if each["kind"] in POSITIONAL]
    kinds, matched = {each["kind"] for each in now}, []
    for index, old in enumerate(then):
        what = f"{where}({old['name']})"
        if old["kind"] in POSITIONAL:
            assert index < len(positional), what
            new = positional[index]
            assert old["kind"] not in NAMED or new is named.get(old["name"]), what
        elif old["name"] in named:
            new = named[old["name"]]
        elif old["kind"] == "VAR_POSITIONAL":
            assert "VAR_POSITIONAL" in kinds, what
            continue
        else:
            assert "VAR_KEYWORD" in kinds, what
            continue
        assert "default" not in old or new.get("default") == old["default"], what
        matched.append(new)
    for new in (*positional, *named.values()):
        assert new in matched or "default" in new, f"{where}({new['name']})"


def test_python_names_and_signatures(release, then, server, bundle):
    names = surface.python_names(server, bundle, release.inputs)
    assert then["python"].keys() <= names.keys()
    for name, old in then["python"].items():
        if old and "bases" in old:
            assert set(old["bases"]) <= set(names[name]["bases"]), name
        elif old:
            assert_accepts_the_same_calls(names[name]["parameters"], old["parameters"], name)


def test_compile_takes_every_keyword(release, then, server, tmp_path):
    """A signature with ``**keywords`` cannot show that, so these are real calls."""
    parameters = then["python"]["lowbit.compile"]["parameters"]
    keywords = {each["name"]: ast.literal_eval(each["default"]) for each in parameters if "default" in each}
    source, output = release.folder / "model.onnx", tmp_path / "m.lowbit"
    report = lowbit.compile(source, output, **keywords)
    assert report.bundle_bytes == output.stat().st_size
    assert 0 < report.outputs[0].relative_error < 0.01
    with Client(server.url, surface.ADMIN_KEY) as client:
        assert client.compile("other", source, **keywords).status()["kind"] == "compile"
        for job in client.jobs("other"):
            client.job(job["id"]).cancel()


def test_commands_list_their_flags(then):
    for command, flags in then["flags"].items():
        assert set(flags) <= set(surface.flags_of(command.split())), command


def test_command_lines_run(release, then, monkeypatch):
    monkeypatch.chdir(release.folder)
    for line in then["command_lines"]:
        succeeded, output = surface.run_command(*line)
        assert succeeded, (line, output)


def test_variables_are_read(then, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [name for name in then["checked_variables"] if not surface.refuses_variable(name)] == []


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("LOWBIT_JOBS_DB", "none", "PostgreSQL"), ("LOWBIT_ISA", "none", "LOWBIT_ISA")],
)
def test_variables_that_are_read_later(bundle, tmp_path, name, value, cause):
    command, variables = [*LOWBIT, "serve", bundle, "--port", "0"], environment(**{name: value})
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert cause in done.stderr


def test_variables_alone_set_up_a_server(then, bundle, tmp_path):
    options = then["serve_options"] | {"--paths": bundle, "--host": "127.0.0.2"}
    variables = {
        f"LOWBIT_{flag[2:].upper().replace('-', '_')}": str(value) for flag, value in options.items()
    }
    with Server(tmp_path, env=variables) as server:
        assert server.address.startswith("127.0.0.2:")
        assert (tmp_path / options["--data-dir"]).is_dir()
        server.get("/v2/models/m").expect(401, "unauthorized")
        server.get("/v2/models/m", surface.CALLER | {"Origin": options["--trusted-origins"]}).ok()


def test_routes(then, server):
    assert set(then["routes"]) <= set(surface.routes(server))


def test_errors_and_metrics(release, then, server):
    errors, metrics = surface.errors_and_metrics(server, release.inputs)
    assert then["errors"].items() <= errors.items()
    assert set(then["metrics"]) <= set(metrics)


def test_error_codes_stay_in_the_manual(then):
    """This covers the codes that take a crash, a full disk or a wait, which the server's tests provoke."""
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    assert [code for code in then["error_codes"] if f"`{code}`" not in manual] == []
