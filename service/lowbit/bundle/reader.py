"""Opens a bundle, checking every size and offset before touching its data."""

import hashlib
import mmap
import os
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from lowbit.bundle.consistency import contradictions
from lowbit.bundle.files import user_path
from lowbit.bundle.manifest import FORMAT_VERSION, MANIFEST_MEMBER, Manifest
from lowbit.errors import BundleError

_MAX_MANIFEST_BYTES = 16 << 20
_READ_BYTES = 1 << 20
_LEAST_ALIGNMENT_BYTES = 64
_DAMAGE = (EOFError, OSError, OverflowError, RuntimeError, ValueError)
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True)
class Bundle:
    path: Path
    digest: str
    """SHA-256 of the manifest, in hex. It identifies the bundle, as the manifest has every checksum."""
    manifest: Manifest
    size_bytes: int
    offsets: dict[str, int]
    mapping: mmap.mmap

    def member(self, name: str) -> memoryview:
        """A read-only view of the mapped file; it keeps the mapping alive."""
        start = self.offsets[name]
        return memoryview(self.mapping)[start : start + self.manifest.members[name].size_bytes]


class _Versioned(msgspec.Struct):
    format_version: int


def open_bundle(path: str | os.PathLike[str], *, verify: bool = True) -> Bundle:
    """Maps a bundle. ``verify`` checks every checksum; skip it only for a copy already verified."""
    if not isinstance(path, str | os.PathLike):
        raise BundleError(f"The bundle is a {type(path).__name__}; pass the path of a .lowbit file.")
    path = user_path(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise BundleError(f"Cannot read the bundle {path}: {error.strerror}.") from error
    with file:
        try:
            return _read(path, file, verify)
        except BundleError:
            raise
        except (zipfile.BadZipFile, msgspec.DecodeError, struct.error, *_DAMAGE) as error:
            raise BundleError(
                f"{path.name} is damaged or is not a lowbit bundle ({error}); compile or copy it again."
            ) from error


def _read(path: Path, file: BinaryIO, verify: bool) -> Bundle:
    size_bytes = os.fstat(file.fileno()).st_size
    with zipfile.ZipFile(file) as archive:
        entries = {info.filename: info for info in archive.infolist()}
        entry = _stored_entry(entries, MANIFEST_MEMBER)
        if entry.file_size > _MAX_MANIFEST_BYTES:
            raise ValueError("its manifest is too large")
        text = archive.read(entry)
    version = msgspec.json.decode(text, type=_Versioned).format_version
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{path.name} has bundle format {version}, and this lowbit reads up to format {FORMAT_VERSION};"
            " upgrade lowbit."
        )
    manifest = msgspec.json.decode(text, type=Manifest)
    if problem := next(contradictions(manifest), None):
        raise ValueError(problem)

    offsets = {}
    for name, checksum in manifest.members.items():
        entry = _stored_entry(entries, name)
        offsets[name] = _data_offset(file, entry)
        if entry.file_size != checksum.size_bytes or offsets[name] + entry.file_size > size_bytes:
            raise ValueError(f"{name} has the wrong size")
        if offsets[name] % _LEAST_ALIGNMENT_BYTES:
            raise ValueError(f"{name} is not aligned, as happens when a bundle is zipped again")
        if verify and _sha256(file, offsets[name], entry.file_size) != checksum.sha256:
            raise ValueError(f"{name} does not match its checksum")
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Bundle(path, hashlib.sha256(text).hexdigest(), manifest, size_bytes, offsets, mapping)


def _stored_entry(entries: dict[str, zipfile.ZipInfo], name: str) -> zipfile.ZipInfo:
    if name not in entries:
        raise ValueError(f"it has no {name}")
    if entries[name].compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} has been compressed")
    return entries[name]


def _data_offset(file: BinaryIO, entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise ValueError(f"{entry.filename} has no header")
    return int(entry.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes)


def _sha256(file: BinaryIO, offset: int, size_bytes: int) -> str:
    # Reading, unlike mapping, turns a file that shrinks meanwhile into a mismatch instead of a SIGBUS.
    digest = hashlib.sha256()
    file.seek(offset)
    for start in range(0, size_bytes, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, size_bytes - start)))
    return digest.hexdigest()
