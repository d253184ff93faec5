"""Prints how close each sentence is to the first."""

import os
import sys

from lowbit_client import Client

sentences = sys.argv[1:]
with Client(
    os.environ.get("LOWBIT_URL", "http://localhost:8000"), os.environ.get("LOWBIT_API_KEY")
) as client:
    vectors = client.embed(sentences, model="all-MiniLM-L6-v2")
for cosine, sentence in zip(vectors @ vectors[0], sentences, strict=True):
    print(f"{cosine:6.3f}  {sentence}")
