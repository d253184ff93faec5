"""Requests generated from the OpenAPI document, valid and not, get only the replies that it describes."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser

import lowbit
from support.server import Server, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "admin-secret"
# Left out: positive_data_acceptance, since no schema can say which tensors a model takes, and
# negative_data_rejection, since the envelope takes null for any optional field.
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "allow_header_conformance",
    "ignored_auth",
)
# Generated names would rarely get past 404.
REAL_NAMES = """
[parameters]
"path.name" = "m"
"path.version" = "1"
"path.variable" = "W"
"path.id" = "{job}"
"""


@pytest.mark.parametrize("names", ["real", "generated"])
def test_no_generated_request_breaks_the_contract(tmp_path, show, names):
    text = "m (float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, W) }"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype=np.float32), "W"))
    lowbit.compile(model, bundle := tmp_path / "m.lowbit", precision="fp8", variable="W")

    with Server(tmp_path, bundle, "--api-key", "caller-secret", "--admin-key", KEY) as server:
        key = {"Authorization": f"Bearer {KEY}"}
        job = server.submit("m", {"x": np.ones((1, 3), np.float32)}, key).ok(202)
        config = tmp_path / "schemathesis.toml"
        config.write_text(REAL_NAMES.format(job=job["id"]) if names == "real" else "")
        options = {
            "--header": f"Authorization: Bearer {KEY}",
            "--checks": ",".join(CHECKS),
            "--phases": "examples,coverage,fuzzing",
            "--seed": "1",
            "--max-examples": "30",
            "--max-redirects": "0",
            "--request-timeout": "70",
            "--generation-database": "none",
            "--suppress-health-check": "all",
        }
        if names == "real":
            options["--exclude-path-regex"] = "/unload$"
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "--no-color",
            "--config-file",
            config,
            "run",
        ]
        run = subprocess.run(
            [*command, f"{server.url}/openapi.json", *(f"{name}={value}" for name, value in options.items())],
            cwd=tmp_path,
            env=environment(no_proxy="*"),
            capture_output=True,
            text=True,
            timeout=800,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        operations, cases = (
            int(re.search(each, run.stdout)[1]) for each in (r"Tested: (\d+)", r"(\d+) generated")
        )
        show(operations=operations, cases=cases)
        assert operations >= 35
        assert server.get("/v2/health/live").status == 200
