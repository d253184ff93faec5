"""From sentences to embeddings, with MiniLM at int8. Prints how close each sentence is to the first."""

import argparse
import os
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

from lowbit_client import Client, LowbitError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = "minilm"
BATCH_SENTENCES = 32
LONGEST_TOKENS = 256


def embed(client: Client, sentences: list[str]) -> np.ndarray:
    """A row of unit length for each sentence: the mean of its tokens' vectors, without the padding."""
    tokenizer = Tokenizer.from_pretrained(REPOSITORY).compile()
    sums = []
    for start in range(0, len(sentences), BATCH_SENTENCES):
        encoded = tokenizer.encode_batch(
            sentences[start : start + BATCH_SENTENCES],
            padding=Padding(),
            truncation=Truncation(max_length=LONGEST_TOKENS),
        )
        mask = np.array([each.attention_mask for each in encoded], np.float32)
        feeds = {
            "input_ids": [each.ids for each in encoded],
            "attention_mask": mask,
            "token_type_ids": [each.type_ids for each in encoded],
        }
        tokens = client.infer(MODEL, feeds)["last_hidden_state"]
        sums.append((tokens * mask[:, :, None]).sum(axis=1))
    rows = np.concatenate(sums)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--save", type=Path, metavar="FILE.npy", help="where to keep the embeddings")
    parser.add_argument("--url", default="http://localhost:8000")
    arguments = parser.parse_args()

    with Client(arguments.url, os.environ.get("LOWBIT_API_KEY")) as client:
        if MODEL not in {entry["name"] for entry in client.index(ready=True)}:
            onnx = hf_hub_download(REPOSITORY, "onnx/model.onnx")
            client.compile(MODEL, onnx, precision="int8").result()
        embeddings = embed(client, arguments.sentences)

    for cosine, sentence in zip(embeddings @ embeddings[0], arguments.sentences, strict=True):
        print(f"{cosine:6.3f}  {sentence}")
    if arguments.save:
        np.save(arguments.save, embeddings)


if __name__ == "__main__":
    try:
        main()
    except LowbitError as error:
        raise SystemExit(str(error)) from None
