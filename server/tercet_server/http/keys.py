"""The API keys: their names, their limits, and what each has used."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

import trio
from pydantic import BeforeValidator, ConfigDict, Field, SecretStr

from tercet_engine import StrictNumbers
from tercet_server.http.errors import ApiError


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

    @property
    def has_admin(self) -> bool:
        return self._admin is not None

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
        self._admin = _digest(admin_key.get_secret_value().encode()) if admin_key else None

    def find(self, offered: Iterable[bytes]) -> Key | None:
        return next(filter(None, (self._by_digest.get(_digest(each)) for each in offered)), None)

    def is_admin(self, offered: Iterable[bytes]) -> bool:
        return any(_digest(each) == self._admin for each in offered)


def _digest(key: bytes) -> bytes:
    """Only hashes are compared, so that timing reveals nothing of a key."""
    return hashlib.sha256(key).digest()
