"""Writes a bundle: an uncompressed zip whose members start on page boundaries."""

import hashlib
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from lowbit.bundle.files import replacing
from lowbit.bundle.manifest import MANIFEST_MEMBER, Checksum, Manifest

MEMBER_ALIGNMENT_BYTES = 4096
_PADDING_FIELD_ID = 0xD935
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20

Chunks = Iterable[bytes | memoryview]


def write_bundle(path: Path, manifest: Manifest, members: Mapping[str, Chunks]) -> None:
    """Streams the members in order, then the manifest with their checksums. The write is atomic."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        checksums = {name: _add(archive, file.tell(), name, data) for name, data in members.items()}
        sealed = msgspec.structs.replace(manifest, members=checksums)
        _add(archive, file.tell(), MANIFEST_MEMBER, [msgspec.json.encode(sealed)])


def _add(archive: zipfile.ZipFile, position: int, name: str, chunks: Chunks) -> Checksum:
    info = zipfile.ZipInfo(name)  # dated 1980, so that the same input gives the same bytes
    info.external_attr = 0o644 << 16
    header_bytes = _LOCAL_HEADER_BYTES + len(name) + 4 + _ZIP64_FIELD_BYTES
    padding = -(position + header_bytes) % MEMBER_ALIGNMENT_BYTES
    info.extra = struct.pack("<HH", _PADDING_FIELD_ID, padding) + bytes(padding)
    digest = hashlib.sha256()
    with archive.open(info, "w", force_zip64=True) as member:
        for chunk in chunks:
            digest.update(chunk)
            member.write(chunk)
    info.extra = b""  # the central directory needs no padding
    return Checksum(info.file_size, digest.hexdigest())
