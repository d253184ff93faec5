"""mosec as an embeddings server: a tokenizer, ONNX Runtime and mean pooling, in OpenAI's form."""

import base64
import os
import sys
from typing import Any

import mosec
import numpy as np
import stock
from tokenizers import Tokenizer

_MOST_PADDING = 1.25


class Model(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.session = stock.load()
        self.tokenizer = Tokenizer.from_file(os.environ["PEER_TOKENIZER"]).compile()

    def forward(self, data: Any) -> Any:
        requests = [data] if stock.BATCH == 1 else data
        vectors = iter(self._embed([text for request in requests for text in request["input"]]))
        answers = [
            {"data": [{"embedding": base64.b64encode(next(vectors)).decode()} for _ in request["input"]]}
            for request in requests
        ]
        return answers[0] if stock.BATCH == 1 else answers

    def _embed(self, texts: list[str]) -> list[bytes]:
        """Texts of about one length run together, so that little is padding."""
        tokens = [list(each.ids) for each in self.tokenizer.encode_batch(texts, padding=None)]
        groups: list[list[int]] = []
        for index in sorted(range(len(texts)), key=lambda i: -len(tokens[i])):
            if not groups or len(tokens[groups[-1][0]]) > _MOST_PADDING * len(tokens[index]):
                groups.append([])
            groups[-1].append(index)
        vectors = {}
        for group in groups:
            longest = len(tokens[group[0]])
            ids = np.array([tokens[i] + [0] * (longest - len(tokens[i])) for i in group])
            mask = (ids != 0).astype(np.int64)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            sums = np.einsum("nth,nt->nh", self.session.run(None, feeds)[0], mask.astype(np.float32))
            vectors |= zip(group, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True)
        return [vectors[index].tobytes() for index in range(len(texts))]


if __name__ == "__main__":
    sys.argv += f"--address 127.0.0.1 --port {stock.PORT} --log-level error --timeout 30000".split()
    server = mosec.Server()
    server.append_worker(
        Model, num=stock.WORKERS, max_batch_size=stock.BATCH, max_wait_time=1, route="/v1/embeddings"
    )
    server.run()
