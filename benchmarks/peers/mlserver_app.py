"""MLServer, whose REST interface takes JSON tensors only."""

import json
import os
import sys
from pathlib import Path

import stock
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Model(MLModel):
    async def load(self) -> bool:
        self.session = stock.load()
        return True

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        y = self.session.run(None, {each.name: NumpyCodec.decode_input(each) for each in request.inputs})[0]
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


if __name__ == "__main__":
    settings = {
        "debug": False,
        "host": "127.0.0.1",
        "http_port": stock.PORT,
        "grpc_port": 0,
        "metrics_endpoint": None,
        "gzip_enabled": False,
        "parallel_workers": stock.WORKERS if stock.WORKERS > 1 else 0,
    }
    Path("settings.json").write_text(json.dumps(settings))
    Path("model-settings.json").write_text(
        json.dumps({"name": "model", "implementation": "mlserver_app.Model"})
    )
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    os.execl(Path(sys.executable).with_name("mlserver"), "mlserver", "start", ".")
