"""Prints each image's ImageNet class."""

import os
import sys
from pathlib import Path

from lowbit_client import Client

with Client(
    os.environ.get("LOWBIT_URL", "http://localhost:8000"), os.environ.get("LOWBIT_API_KEY")
) as client:
    for path in map(Path, sys.argv[1:]):
        labels, scores = client.classify(path, model="resnet-50", top_k=1)
        print(f"{path.name}: {labels[0]} ({scores[0]:.0%})")
