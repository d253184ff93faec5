import sys
from dataclasses import dataclass

import onnx
import pytest

from lowbit.cli.main import main
from support.models import two_layers


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in a folder that holds model.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "model.onnx")

    def run(line, succeeds=True):
        monkeypatch.setattr(sys, "argv", ["lowbit", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        (out, err), code = capsys.readouterr(), caught.value.code
        result = Result(1, out, err + code) if isinstance(code, str) else Result(code or 0, out, err)
        assert (result.status == 0) == succeeds, result
        return result

    return run
