"""KServe's Python model server, with binary tensors both ways."""

import functools

import kserve
import stock
from kserve.utils.numpy_codec import from_np_dtype

session = functools.cache(stock.load)  # Each worker process loads its own.


class Model(kserve.Model):
    async def predict(self, request: kserve.InferRequest, headers: object = None) -> kserve.InferResponse:
        y = session().run(None, {each.name: each.as_numpy() for each in request.inputs})[0]
        output = kserve.InferOutput("y", list(y.shape), from_np_dtype(y.dtype))
        output.set_data_from_numpy(y, binary_data=True)
        return kserve.InferResponse(request.id or "", self.name, [output], use_binary_outputs=True)


if __name__ == "__main__":
    model = Model("model")
    model.ready = True
    server = kserve.ModelServer(
        stock.PORT, workers=stock.WORKERS, enable_grpc=False, enable_latency_logging=False
    )
    server.start([model])
