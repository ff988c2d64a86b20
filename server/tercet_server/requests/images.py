"""Gets the bytes of a request's images: out of a data URL, or from a host that was allowed."""

import base64
import ipaddress
import re
import ssl
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import unquote

import httpx
import trio

from tercet_server.http.errors import invalid

MAX_SECONDS = 10
MAX_REDIRECTS = 5
_PUBLIC = "public"
# A NAT64 gateway passes these on to the IPv4 address inside them, which may be a private one.
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")


class ImageFetcher:
    """A fetch runs in its request's scope, so it ends with that."""

    def __init__(self, allowed: Sequence[str], max_bytes: int) -> None:
        self._allowed = {host.lower().strip("[]").rstrip(".") for host in allowed}
        self._max_bytes = max_bytes
        self._tls: ssl.SSLContext | None = httpx.create_ssl_context() if allowed else None

    async def read(self, urls: Sequence[str], optional: int = 0) -> list[bytes]:
        """Of the first `optional`, one that cannot be read is empty.

        The fetched ones share one limit on time, and one on size. The newest go first.
        """
        images = [b""] * len(urls)
        room, deadline = self._max_bytes, trio.current_time() + MAX_SECONDS
        for index in [*range(optional, len(urls)), *reversed(range(optional))]:
            try:
                if (url := urls[index].strip())[:5].lower() == "data:":
                    images[index] = await trio.to_thread.run_sync(_from_data_url, url)
                    continue
                with trio.fail_at(deadline):
                    images[index] = await self._fetch(httpx.URL(url), room)
                room -= len(images[index])
                continue
            except trio.TooSlowError:
                problem = f"was not fetched within {MAX_SECONDS} s"
            except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError, UnicodeError):
                problem = "could not be fetched"
            except ValueError as error:
                problem = str(error)
            if index >= optional:
                raise invalid(f"image {index + 1} in messages {problem}", "messages")
        return images

    async def _fetch(self, url: httpx.URL, room: int) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            # Connect to the address that was checked, so that DNS rebinding cannot change it.
            target = url.copy_with(host=await self._address_of(url))
            headers = {"host": url.netloc.decode(), "accept-encoding": "identity"}
            name = {"sni_hostname": url.raw_host.decode()}
            assert self._tls is not None
            async with (
                httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client,
                client.stream("GET", target, headers=headers, extensions=name) as response,
            ):
                if not response.has_redirect_location:
                    return await self._body(response, room)
                url = url.join(response.headers["location"])
        raise ValueError(f"is behind more than {MAX_REDIRECTS} redirects")

    async def _address_of(self, url: httpx.URL) -> str:
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("has a URL that is not a data, http or https URL")
        named = url.host.rstrip(".") in self._allowed - {_PUBLIC}
        if named or _PUBLIC in self._allowed:
            found = await trio.socket.getaddrinfo(url.raw_host, None, type=trio.socket.SOCK_STREAM)
            # IPv4 first, as many machines have an IPv6 address but no route.
            addresses = sorted((str(entry[4][0]) for entry in found), key=lambda a: ":" in a)
            if named or all(map(is_public, addresses)):
                return addresses[0]
        raise ValueError(
            f"is at {url.host!r:.100}, which --allow-image-urls does not allow; send a data URL"
        )

    async def _body(self, response: httpx.Response, room: int) -> bytes:
        if response.status_code != 200:
            raise ValueError(f"could not be fetched: its host answered {response.status_code}")
        body = bytearray()
        chunks: Any = response.aiter_raw()
        async with aclosing(chunks):
            async for chunk in chunks:
                body += chunk
                if len(body) > room:
                    raise ValueError(
                        f"passes the limit of {self._max_bytes} bytes (--max-body-bytes)"
                    )
        return bytes(body)


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(parsed.packed[-4:]) if parsed in _TRANSLATED else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    return parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)


def _from_data_url(url: str) -> bytes:
    """Its media type does not matter. Its base64 may be wrapped, unpadded or URL-safe."""
    kind, _, data = url.partition(",")
    data = re.sub(r"[\s=]", "", unquote(data))
    with suppress(ValueError):
        if kind.lower().endswith("base64"):
            return base64.b64decode(data + "=" * (-len(data) % 4), "-_", validate=True)
    raise ValueError("has a data URL that is not valid base64")
