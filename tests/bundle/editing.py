"""Makes bundles that are wrong, but whose checksums hold."""

import hashlib
import json
import struct
import zipfile


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(source, target, edit_manifest=lambda manifest: None, members=None):
    members = read_members(source) | (members or {})
    manifest = json.loads(members.pop("manifest.json"))
    manifest["members"] = {
        name: {"size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in members.items()
    }
    edit_manifest(manifest)
    with target.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            info, padding = zipfile.ZipInfo(name), -(file.tell() + 34 + len(name)) % 64
            info.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
            archive.writestr(info, data)
    return target
