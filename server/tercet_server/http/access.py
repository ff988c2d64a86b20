"""Who has sent a request, and whether it may pass: by its key, or else its Host and Origin."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from werkzeug.datastructures import Headers

from tercet_engine import Client
from tercet_server.http.errors import ApiError
from tercet_server.http.keys import Key, KeyRing

_OPEN_PATHS = re.compile(r"/|/health(/live)?|/ui/static/[\w.]+")  # the page asks for the key
_STATUS_PATHS = "/health", "/metrics", "/ui/status"  # these show the admin key everything
_KEY_PROTOCOL = "key."
_EXPOSED_HEADERS = "retry-after, x-request-id, x-should-retry, x-unenforced-keywords"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_LENGTH = 256


@dataclass(frozen=True)
class Caller:
    key: Key
    address: str = ""
    request_id: str | None = None
    """Its own, from `X-Request-Id`."""
    traceparent: str | None = None

    @property
    def trace_id(self) -> str | None:
        return self.traceparent and self.traceparent.split("-")[1]

    def client(self, user: str = "", priority: int = 0, cache_salt: str = "") -> Client:
        """Clients are told apart by key, then by `user`, and without that by address."""
        return Client(
            tenant=self.key.tenant,
            user=f"user {user[:_MAX_LENGTH]}" if user else self.address,
            weight=self.key.settings.weight,
            max_running=self.key.settings.max_running,
            priority=priority,
            cache_salt=cache_salt,
        )


class AccessControl:
    def __init__(
        self,
        keys: KeyRing,
        origins: Iterable[str],
        hosts: Iterable[str],
        *,
        exposed: bool,
    ) -> None:
        """`exposed` says that the server listens beyond loopback."""
        self._keys = keys
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self._hosts = set(map(_host_name, hosts))
        self._exposed = exposed

    def identify(self, path: str, headers: Headers, address: str) -> tuple[Caller, ApiError | None]:
        """One that may not pass is anonymous, and comes with its refusal."""
        key, refusal = self._keys.anonymous, None
        try:
            key = self._check(path, headers)
        except ApiError as error:
            refusal = error
        parent = _TRACEPARENT.match(headers.get("traceparent", "").lower())
        request_id = headers.get("x-request-id", "")[:_MAX_LENGTH]
        return Caller(key, address, request_id or None, parent[0] if parent else None), refusal

    def _check(self, path: str, headers: Headers) -> Key:
        """The request's API key. Raises an `ApiError` if it may not pass."""
        keys, offered = self._keys, _offered_keys(headers)
        if path == "/admin" or path.startswith("/admin/"):
            if not keys.has_admin:
                raise ApiError(404, "not_found", "/admin is off: start the server with --admin-key")
            if not keys.is_admin(offered):
                raise _refusal("admin key", offered)
            return keys.admin
        if not keys.is_required:
            self._check_browser(headers.get("origin"), headers.get("host", ""))
        elif key := keys.find(offered):
            return key
        elif path in _STATUS_PATHS and keys.is_admin(offered):
            return keys.admin
        elif not _OPEN_PATHS.fullmatch(path):
            raise _refusal("API key", offered)
        return keys.anonymous

    def cors_headers(self, headers: Headers) -> dict[str, str]:
        """What lets a page of an allowed origin send requests and read the answers."""
        origin = headers.get("origin")
        if origin is None or not self._allows_origin(origin):
            return {}
        return {
            "access-control-allow-origin": origin,
            "access-control-allow-methods": "GET, POST, DELETE",
            "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
            "access-control-expose-headers": _EXPOSED_HEADERS,
            "access-control-max-age": "600",
            "vary": "origin",
        }

    def _check_browser(self, origin: str | None, host: str) -> None:
        if not self._exposed and not self._answers_to(_host_name(host)):
            raise ApiError(
                403,
                "host_not_allowed",
                f"this server does not answer to {host!r:.100}: name it with --allow-host",
            )
        if origin is None or self._allows_origin(origin):
            return
        # After DNS rebinding the two headers agree, so the name must also be one that is ours.
        same = origin.lower().partition("://")[2] == host.lower()
        if not (same and self._answers_to(_host_name(host))):
            raise ApiError(
                403,
                "origin_not_allowed",
                f"pages from {origin!r:.100} may not use this server: name it with --allow-origin",
            )

    def _allows_origin(self, origin: str) -> bool:
        return not self._origins.isdisjoint([origin.lower(), "*"])

    def _answers_to(self, name: str) -> bool:
        """Whether the name is allowed, or is one that an attacker cannot use for DNS rebinding."""
        if not self._hosts.isdisjoint([name, "*"]) or _address(name):
            return True
        if self._exposed and ("." not in name or name.endswith((".local", ".internal"))):
            return True
        return name in ("", "localhost") or name.endswith(".localhost")


def is_loopback(address: str) -> bool:
    parsed = _address(address)
    return parsed is not None and parsed.is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _host_name(host: str) -> str:
    """Without its scheme, port, brackets or final dot."""
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host


def _refusal(kind: str, offered: list[bytes]) -> ApiError:
    problem = f"the {kind} is wrong" if offered else f"an {kind} is needed"
    return ApiError(401, "invalid_api_key", f"{problem}: send `Authorization: Bearer KEY`")


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # The one header that a browser's WebSocket can set.
    for protocol in ",".join(headers.getlist("sec-websocket-protocol")).split(","):
        if protocol.strip().startswith(_KEY_PROTOCOL):
            keys.append(unquote(protocol.strip().removeprefix(_KEY_PROTOCOL), "latin-1"))
    return [key.encode("latin-1") for key in keys if key]
