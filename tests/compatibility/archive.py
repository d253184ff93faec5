"""A release's archive: the files that it stored, and ``record.json`` with what it answered."""

import base64
import json
import tarfile
from pathlib import Path

import numpy as np

RELEASES = Path(__file__).parent / "releases"
SUFFIX = ".tar.xz"
RECORDED = sorted(RELEASES.glob(f"*{SUFFIX}"))


def pack(folder, record, path):
    (folder / "record.json").write_text(json.dumps(record, default=_encode_array))
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name, filter=_anonymous)


def unpack(path, folder):
    """Extracts the files into ``folder``, and returns the record."""
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "record.json").read_text(), object_hook=_decode_array)


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def _encode_array(array):
    data = array.tolist() if array.dtype.hasobject else base64.b64encode(array.tobytes()).decode()
    return {"array": data, "dtype": array.dtype.str, "shape": array.shape}


def _decode_array(fields):
    if "array" not in fields:
        return fields
    data, dtype = fields["array"], np.dtype(fields["dtype"])
    array = np.array(data, object) if dtype.hasobject else np.frombuffer(base64.b64decode(data), dtype)
    return array.reshape(fields["shape"])
