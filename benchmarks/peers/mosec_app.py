"""mosec, which has no tensor protocol: bodies are MessagePack of {name: [type, shape, bytes]}, unchecked."""

import sys
from collections import defaultdict
from typing import Any

import mosec
import numpy as np
import stock
from mosec.mixin import MsgpackMixin


class Model(MsgpackMixin, mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.session = stock.load()

    def forward(self, data: Any) -> Any:
        if stock.BATCH == 1:
            y = self.session.run(None, _arrays(data))[0]
            return [y.shape, y.tobytes()]
        requests, groups, answers = [_arrays(each) for each in data], defaultdict(list), {}
        for index, feeds in enumerate(requests):
            groups[tuple(x.shape for x in feeds.values())].append(index)
        for members in groups.values():
            joined = {name: np.concatenate([requests[i][name] for i in members]) for name in requests[0]}
            answers |= zip(members, np.split(self.session.run(None, joined)[0], len(members)), strict=True)
        return [[answers[i].shape, answers[i].tobytes()] for i in range(len(requests))]


def _arrays(request: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.ndarray(shape, dtype, data) for name, (dtype, shape, data) in request.items()}


if __name__ == "__main__":
    sys.argv += [
        "--address",
        "127.0.0.1",
        "--port",
        str(stock.PORT),
        "--log-level",
        "error",
        "--timeout",
        "30000",
    ]
    server = mosec.Server()
    server.append_worker(Model, num=stock.WORKERS, max_batch_size=stock.BATCH, max_wait_time=1)
    server.run()
