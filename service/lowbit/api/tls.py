"""The server's TLS certificate, for HTTP and gRPC alike. It is read again when its files change."""

import asyncio
import base64
import logging
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from lowbit.errors import InvalidInputError
from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_MAX_FILE_BYTES = 1 << 20
_CERT_FLAG, _KEY_FLAG = "--tls-cert-file", "--tls-key-file"
# How a certificate names an RSA, P-256 or P-384 key. gRPC loads other keys, and then fails every handshake.
_GRPC_KEY_TYPES = tuple(
    map(bytes.fromhex, ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022"))
)


class Pem(NamedTuple):
    key: bytes
    chain: bytes


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path, for_grpc: bool = False) -> None:
        """Raises unless the files hold a certificate and its key."""
        self._cert_file = cert_file
        self._key_file = key_file
        self._for_grpc = for_grpc
        self.pem = self._read()
        self.context = self._latest = self._new_context(self.pem)
        self.context.sni_callback = self._use_latest  # it is called for each handshake, even with no name

    async def watch(self) -> None:
        """Gives new connections a renewed certificate. While the files are wrong, the last good one stays."""
        errors = ErrorLog(_log, "Keeping the earlier TLS certificate")
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with errors.catching(InvalidInputError):
                if (pem := await asyncio.to_thread(self._read)) != self.pem:
                    self._latest, self.pem = await asyncio.to_thread(self._new_context, pem), pem
                    _log.info("Loaded the new TLS certificate from %s", self._cert_file)

    def _use_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._latest

    def _read(self) -> Pem:
        chain = _read_pem(_CERT_FLAG, self._cert_file, "CERTIFICATE")
        return Pem(_read_pem(_KEY_FLAG, self._key_file, "PRIVATE KEY"), chain)

    def _new_context(self, pem: Pem) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and later
        try:
            context.load_cert_chain(self._cert_file, self._key_file, self._refuse_passphrase)
        except OSError as error:
            if getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise InvalidInputError(
                    f"The key in {self._key_file} does not belong to the first certificate in"
                    f" {self._cert_file}; give a matching pair, with the server's own certificate first."
                ) from None
            raise InvalidInputError(
                f"The certificate in {self._cert_file} or the key in {self._key_file} is damaged or too weak"
                f" ({error}); check them with `openssl x509` and `openssl pkey`."
            ) from None
        if self._for_grpc and not _suits_grpc(pem.chain):
            raise InvalidInputError(
                f"gRPC cannot use the type of key in {self._key_file}; use an RSA, P-256 or P-384 key."
            )
        return context

    def _refuse_passphrase(self) -> NoReturn:
        raise InvalidInputError(
            f"The key in {self._key_file} needs a passphrase; write it without one, with `openssl pkey`."
        )


def _suits_grpc(chain: bytes) -> bool:
    first = base64.b64decode(chain.split(b"CERTIFICATE-----")[1].partition(b"-----")[0])
    return any(kind in first for kind in _GRPC_KEY_TYPES)


def _read_pem(flag: str, path: Path, label: str) -> bytes:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {flag} {path} ({error.strerror}); check the path.") from None
    if f"{label}-----" not in text:
        raise InvalidInputError(
            f"{flag} {path} holds no {label.lower()}; give a PEM file in ASCII or UTF-8, with a line that"
            f" ends in {label}-----."
        )
    return text.encode()
