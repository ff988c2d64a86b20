"""The API keys and their limits, and who may pass: by a key, or else by Host and Origin."""

import hashlib
import ipaddress
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated
from urllib.parse import unquote, urlsplit

import trio
from pydantic import BeforeValidator, ConfigDict, Field, SecretStr
from werkzeug.datastructures import Headers

from tercet_engine import Client, StrictNumbers
from tercet_server.http.errors import ApiError

_OPEN_PATHS = re.compile(r"/|/health(/live)?|/ui/static/[\w.]+")  # the page asks for the key
_STATUS_PATHS = "/health", "/metrics", "/ui/status"  # these show the admin key everything
_MANAGING_PATHS = "/api/pull", "/api/delete"  # their routes refuse any key but the admin's
_KEY_PROTOCOL = "key."
_EXPOSED_HEADERS = "retry-after, x-request-id, x-should-retry, x-unenforced-keywords"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_LENGTH = 256


def _as_list(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


class KeySettings(StrictNumbers):
    """A `[keys.NAME]` table."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    key: SecretStr = Field(min_length=1)
    weight: float = Field(default=1, gt=0, allow_inf_nan=False)
    max_running: int | None = Field(default=None, gt=0)
    tokens_per_minute: int | None = Field(default=None, gt=0)
    models: Annotated[list[str], BeforeValidator(_as_list)] = Field(default=["*"])


class Key:
    """The name is empty for `--api-key`, and for the requests of a server that has no keys."""

    def __init__(self, name: str, settings: KeySettings) -> None:
        self.name = name
        self.tenant = _digest(f"{name}={settings.key.get_secret_value()}".encode()).hex()
        """Who owns its cached prefixes and stored responses. A new secret is a new owner."""
        self.settings = settings
        self.is_revoked = False
        self._spent, self._spent_at = 0.0, -math.inf  # a leaky bucket of tokens

    def allows(self, model_names: Iterable[str]) -> bool:
        patterns = self.settings.models
        return any(n == p or fnmatchcase(n, p) for n in model_names for p in patterns)

    def check(self) -> None:
        """Raise an `ApiError` unless it may begin a request now."""
        if self.is_revoked:  # since its WebSocket was opened
            raise ApiError(401, "invalid_api_key", "the API key is no longer valid")
        self.charge(0)
        if (limit := self.settings.tokens_per_minute) and self._spent >= limit:
            seconds = math.floor((self._spent / limit - 1) * 60) + 1
            problem = f"the key {self.name} has used its {limit} tokens a minute"
            raise ApiError(429, "rate_limit_exceeded", problem, retry_after=seconds)

    def charge(self, tokens: int) -> None:
        """A request that has begun is never cut short, so this may go into debt."""
        if limit := self.settings.tokens_per_minute:
            now = trio.current_time()
            left = max(self._spent - (now - self._spent_at) * limit / 60, 0)
            self._spent, self._spent_at = left + tokens, now


class KeyRing:
    def __init__(self, keys: Mapping[str, KeySettings], admin_key: SecretStr | None) -> None:
        self.anonymous = Key("", KeySettings(key=SecretStr("none")))
        self.anonymous.tenant = ""
        self.admin = Key("", KeySettings(key=SecretStr("none")))
        """Stands for the admin key, which may see everything and use no model."""
        self._by_digest: dict[bytes, Key] = {}
        self.replace(keys, admin_key)

    @property
    def is_required(self) -> bool:
        """Once there has been a key, taking the last one away does not open the server to all."""
        return self.anonymous.is_revoked

    def replace(self, keys: Mapping[str, KeySettings], admin_key: SecretStr | None) -> None:
        """A key with the same name and secret as before keeps what it has used."""
        before, self._by_digest = self._by_digest, {}
        for name, settings in keys.items():
            digest = _digest(settings.key.get_secret_value().encode())
            is_same = digest in before and before[digest].name == name
            self._by_digest[digest] = key = before.pop(digest) if is_same else Key(name, settings)
            key.settings = settings
        for key in before.values():
            key.is_revoked = True
        self.anonymous.is_revoked |= bool(keys)
        self.has_admin = bool(admin_key)
        self._admin = _digest(admin_key.get_secret_value().encode()) if admin_key else None

    def find(self, offered: Iterable[bytes]) -> Key | None:
        return next(filter(None, (self._by_digest.get(_digest(each)) for each in offered)), None)

    def is_admin(self, offered: Iterable[bytes]) -> bool:
        return any(_digest(each) == self._admin for each in offered)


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
        self, keys: KeyRing, origins: Iterable[str], hosts: Iterable[str], *, exposed: bool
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
        if path in _MANAGING_PATHS and keys.is_admin(offered):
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
            problem = f"this server does not answer to {host!r:.100}"
            raise ApiError(403, "host_not_allowed", f"{problem}: name it with --allow-host")
        if origin is None or self._allows_origin(origin):
            return
        # After DNS rebinding the two headers agree, so the name must also be one that is ours.
        same = origin.lower().partition("://")[2] == host.lower()
        if not (same and self._answers_to(_host_name(host))):
            problem = f"pages from {origin!r:.100} may not use this server"
            raise ApiError(403, "origin_not_allowed", f"{problem}: name it with --allow-origin")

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


def _digest(key: bytes) -> bytes:
    """Only hashes are compared, so that timing reveals nothing of a key."""
    return hashlib.sha256(key).digest()
