"""Records a release as ``releases/VERSION.tar.xz``, which the tests beside that folder then pick up.

Run it once for each release, from ``tests/``, with the interpreter of that release's checkout:

    RELEASE/.venv/bin/python -m compatibility.recording RELEASE/docs

It uses only the documented surface. An archive stands for what users have, so it is never recorded again.
"""

import argparse
import contextlib
import importlib.metadata
import lzma
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from compatibility import archive
from compatibility.recording.bundles import record_bundles
from compatibility.recording.data_folder import record_data_folder
from compatibility.recording.model import inputs, source_model
from compatibility.recording.programs import record_programs
from compatibility.recording.tasks import record_tasks, write_repositories


def write_sources():
    """The files that the recorded commands read."""
    random = np.random.default_rng(3)
    onnx.save(source_model(), "model.onnx")
    samples = inputs(rows=4, seed=4)
    np.savez("calibration.npz", **samples | {"text": samples["text"].astype(str)})
    np.savez("conv.npz", W=random.standard_normal((2, 2, 3, 3), np.float32))
    np.savez("linear.npz", W=random.standard_normal((16, 64), np.float32))
    write_repositories()


def check_anonymous(path, *folders):
    """Only runs of text are searched, since random weights can spell a short host name."""
    text = b"\n".join(re.findall(rb"[ -~]{8,}", lzma.decompress(path.read_bytes()))).decode()
    for folder in folders:
        assert str(folder) not in text, f"The archive would hold the path {folder}."
    host = rf"(?<![\w+/]){re.escape(socket.gethostname())}(?![\w+/])"
    assert not re.search(host, text), "The archive would hold this machine's name."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("docs", type=Path, help="the release's docs folder")
    docs = parser.parse_args().docs.resolve()
    target = archive.RELEASES / f"{importlib.metadata.version('lowbit')}{archive.SUFFIX}"
    if target.exists():
        sys.exit(f"{target.name} is recorded already.")

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder, feeds = Path(scratch, "release"), inputs()
        folder.mkdir()
        with contextlib.chdir(folder):
            write_sources()
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        record = {
            "inputs": feeds,
            "bundles": record_bundles(folder, docs, feeds),
            "data_folder": record_data_folder(folder, feeds),
            "tasks": record_tasks(folder),
            "programs": record_programs(folder, docs, feeds),
        }
        archive.pack(folder, record, target.name)
        check_anonymous(Path(target.name), scratch, sys.prefix, docs.parent, archive.RELEASES.parents[2])
        shutil.copy(target.name, target)
    print(f"{target.name}: {target.stat().st_size} bytes")


if __name__ == "__main__":
    main()
