"""Writes a bundle's zip file as docs/bundle.md describes it, with none of lowbit's code."""

import hashlib
import json
import struct
import zipfile

from onnx import TensorProto, parser


def graph_members(text, matrices):
    """The graph, given in ONNX's text syntax, with each matrix's bytes as external data."""
    model, weights = parser.parse_model(text), b""
    for name, data in matrices.items():
        tensor = model.graph.initializer.add(name=name, data_type=TensorProto.UINT8, dims=[len(data)])
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", "weights.bin"), ("offset", len(weights)), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))
        weights += data
    return {"graph.onnx": model.SerializeToString(), "weights.bin": weights}


def write_zip(path, manifest, members):
    checksums = {
        name: {"size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in members.items()
    }
    sealed = json.dumps(manifest | {"members": checksums}).encode()
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"manifest.json": sealed}).items():
            info, padding = zipfile.ZipInfo(name), -(file.tell() + 34 + len(name)) % 4096
            info.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
            archive.writestr(info, data)
    return path
