"""Every route in the OpenAPI document is called as its examples say, and answers as its schema says."""

import json
import re

import jsonschema
import numpy as np
from onnx import numpy_helper, parser

import lowbit
from lowbit.api.http.tasks import TASK_PATHS  # routes/test_tasks.py calls these
from support.server import Server, form

# These would take away what the other examples use.
LAST = ("/v2/repository/models/{name}/unload", "/v2/repository/models/{name}/versions/{version}")


def test_every_example_works_and_every_reply_fits_its_schema(tmp_path):
    text = "m (float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, W) }"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype=np.float32), "W"))
    lowbit.compile(model, bundle := tmp_path / "m.lowbit", precision="fp8", variable="W")

    def request_for(operation):
        content = operation.get("requestBody", {}).get("content", {})
        if "application/json" in content:
            example = content["application/json"]["example"]
            jsonschema.validate(example, content["application/json"]["schema"])
            return json.dumps(example), {}
        if "multipart/form-data" in content:
            (options,) = content["multipart/form-data"]["schema"]["properties"]["options"]["examples"]
            return form(model=model.SerializeToString(), options=options.encode())
        return bundle.read_bytes() if content else None, {}

    with Server(tmp_path, "--workers", 1) as server:
        server.upload("m", bundle).ok()
        document = server.get("/openapi.json").ok()
        job = server.submit("m", {"x": np.ones((1, 3), np.float32)}).ok(202)
        server.result(job).ok()
        called = 0
        for template in [*(path for path in document["paths"] if path not in (*LAST, *TASK_PATHS)), *LAST]:
            for method, operation in document["paths"][template].items():
                values = {
                    parameter["name"]: parameter["schema"]["examples"][0]
                    for parameter in operation.get("parameters", ())
                    if parameter["in"] == "path"
                }
                assert set(values) == set(re.findall(r"\{(.*?)\}", template))
                path = template.format_map(values | {"id": job["id"]})
                answer = server.call(method.upper(), path, *request_for(operation))
                assert answer.status in (200, 202), (method, path, answer.body)
                assert "default" in operation["responses"]
                assert "422" not in operation["responses"]

                described = operation["responses"][str(answer.status)]["content"]
                described = described[answer.headers.get_content_type()]
                assert described["schema"], (method, path)
                if answer.headers.get_content_type() == "application/json":
                    schema = described["schema"] | {"components": document["components"]}
                    for body in (answer.json, described.get("example", answer.json)):
                        jsonschema.validate(body, schema)
                if path.endswith("/compile"):
                    server.call("DELETE", answer.headers["Location"]).ok()
                called += 1
        assert called >= 35
