"""Access control: the API and admin keys, and the Origin and Host checks that keep foreign web pages out."""

import contextlib
import enum
import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from lowbit.errors import LowbitError
from lowbit.serving.settings import AccessSettings

_FORWARDING_PREFIXES = (b"forwarded", b"x-forwarded", b"x-original-forwarded", b"x-envoy-", b"tailscale-")
_FORWARDING_SUFFIXES = (b"-real-ip", b"-client-ip", b"-connecting-ip")


class UnauthorizedError(LowbitError):
    code = "unauthorized"


class ForbiddenError(LowbitError):
    code = "forbidden"


class Role(enum.Enum):
    CALLER = "caller"
    ADMIN = "admin"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    def __init__(self, settings: AccessSettings, host: str) -> None:
        self._api_key = _fingerprint(settings.api_key.encode()) if settings.api_key else None
        self._admin_key = _fingerprint(settings.admin_key.encode()) if settings.admin_key else None
        self._loopback = is_loopback(host)
        self._origins = {origin.strip().rstrip("/").lower() for origin in settings.trusted_origins.split(",")}

    def check_key(self, role: Role, authorization: bytes | None) -> None:
        if role is Role.CALLER and self._api_key is None:
            return
        if role is Role.ADMIN and self._admin_key is None:
            if self._loopback and self._api_key is None:
                return
            raise ForbiddenError(
                "This route needs an admin key, because the server has an API key or is reachable from other"
                " machines; restart the server with --admin-key, and send that key."
            )
        held = self.role_of(authorization or b"")
        if held is None:
            raise UnauthorizedError("The key is missing or wrong; send it as 'Authorization: Bearer KEY'.")
        if role is Role.ADMIN and held is not Role.ADMIN:
            raise ForbiddenError("The API key cannot use this route; send the admin key.")

    def check_origin(self, origin_header: bytes, host_header: bytes) -> None:
        origin = origin_header.decode("latin-1").lower()
        if origin and origin in self._origins:
            return
        try:
            parts = urlsplit(origin)
            # A page can point its own name at 127.0.0.1, so matching Host is not enough on loopback.
            own = parts.netloc.encode() == host_header.lower() != b"" and (
                not self._loopback or is_loopback(parts.hostname or "")
            )
        except ValueError:
            own = False
        if not own:
            raise ForbiddenError(
                f"The web origin {origin!r} is refused; list it in --trusted-origins if it is yours."
            )

    def check_host(self, host_header: bytes) -> None:
        """Protects keyless admin routes from DNS rebinding, in which a page's GET carries no Origin."""
        host = host_header.decode("latin-1").lower()
        if self._admin_key is not None or not host or {f"http://{host}", f"https://{host}"} & self._origins:
            return
        with contextlib.suppress(ValueError):
            if is_loopback(urlsplit(f"//{host}").hostname or ""):
                return
        raise ForbiddenError(
            f"The server has no admin key, so this route takes only requests addressed to localhost, not to"
            f" {host!r}; start the server with --admin-key, or list that origin in --trusted-origins."
        )

    def check_direct(self, header_names: Iterable[bytes], http_version: str = "2") -> None:
        """Keeps a request that a proxy has forwarded off keyless admin routes: its sender may be anywhere."""
        if self._admin_key is not None:
            return
        if http_version == "1.0":  # the only trace that nginx leaves by default
            raise ForbiddenError(
                "The server has no admin key, so this route refuses HTTP/1.0, which proxies such as nginx use"
                " to forward requests; start the server with --admin-key."
            )
        for name in header_names:
            if name == b"via" or name.startswith(_FORWARDING_PREFIXES) or name.endswith(_FORWARDING_SUFFIXES):
                raise ForbiddenError(
                    "The server has no admin key, so this route refuses requests that a proxy has forwarded,"
                    f" as the header {name.decode('latin-1').title()} shows; start the server with"
                    " --admin-key."
                )

    def role_of(self, authorization: bytes) -> Role | None:
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            return None
        offered = _fingerprint(key)
        is_admin = hmac.compare_digest(offered, self._admin_key or b"")
        is_caller = hmac.compare_digest(offered, self._api_key or b"")
        return Role.ADMIN if is_admin else Role.CALLER if is_caller else None


def _fingerprint(key: bytes) -> bytes:
    """A hash, so that comparisons do not reveal a key's length. A key from a file may end in a newline."""
    return hashlib.sha256(key.strip()).digest()
