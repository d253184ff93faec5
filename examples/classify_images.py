"""From JPEGs to ImageNet classes, with ResNet-50 at int8. Each image is a job."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from lowbit_client import Client, LowbitError

REPOSITORY = "microsoft/resnet-50"
MODEL = "resnet50"
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def pixels(path: Path) -> np.ndarray:
    """The middle 224 x 224 of the upright image at 256 pixels, normalised, as a batch of one."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (256, 256)).crop((16, 16, 240, 240))
    return ((np.asarray(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="ResNet-50, to compile on the server first")
    parser.add_argument("--url", default="http://localhost:8000")
    arguments = parser.parse_args()
    labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]

    with Client(arguments.url, os.environ.get("LOWBIT_API_KEY")) as client:
        if arguments.onnx:
            client.compile(MODEL, arguments.onnx, precision="int8").result()
        jobs = [client.submit(MODEL, {"pixel_values": pixels(path)}) for path in arguments.images]
        for path, job in zip(arguments.images, jobs, strict=True):
            (logits,) = job.result(timeout=600)["logits"]
            best = logits.argmax()
            probability = 1 / np.exp(logits - logits[best]).sum()
            print(f"{path.name}: {labels[str(best)]} (class {best}, {probability:.0%})")


if __name__ == "__main__":
    try:
        main()
    except (LowbitError, OSError) as error:
        raise SystemExit(str(error)) from None
