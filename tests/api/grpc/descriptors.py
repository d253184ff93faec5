"""Compiles the .proto files into the descriptors that the server loads. ``make protos`` runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2, json_format

FOLDER = Path(__file__).parents[3] / "service/lowbit/api/grpc"
DESCRIPTORS = FOLDER / "descriptors.json"


def compile_protos():
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{FOLDER}", f"-o{output.name}"]
        subprocess.run([*protoc, *sorted(path.name for path in FOLDER.glob("*.proto"))], check=True)
        return json_format.MessageToDict(descriptor_pb2.FileDescriptorSet.FromString(output.read()))


if __name__ == "__main__":
    DESCRIPTORS.write_text(json.dumps(compile_protos(), separators=(",", ":")) + "\n")
