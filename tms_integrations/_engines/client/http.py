"""JSON over HTTP to one engine's server."""

import http.client
import json
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode, urlsplit

from tms_integrations._engines.client.protocol import EngineError

_LONGEST_REASON = 2000


class StatusError(EngineError):
    """The server answered with something other than success."""

    status = 0


class Server:
    """Talks straight to the server: no proxy and no redirect ever sees a key or a handle."""

    def __init__(
        self, url: str, *, api_key: str | None, admin_api_key: str | None, timeout: float
    ) -> None:
        text = url.strip()
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            port = parts.port
        except ValueError as error:
            raise ValueError(f"{url!r} is not a server's URL: {error}") from None
        if parts.username is not None:
            raise ValueError("pass the server's key as api_key, not as part of its URL")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise ValueError(f"{url!r} is not a server's URL, such as http://127.0.0.1:30000")
        self._secure = parts.scheme == "https"
        self._host = parts.hostname
        self._port = port or (443 if self._secure else 80)
        # People paste the base URL that they give to OpenAI clients.
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._api_key = _clean_key("api_key", api_key)
        self._admin_api_key = _clean_key("admin_api_key", admin_api_key) or self._api_key
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self.timeout = timeout

    def is_local(self) -> bool:
        """Whether the server runs on this host, which shows by whether its address can be bound."""
        for family, kind, _, _, address in socket.getaddrinfo(
            self._host, 0, type=socket.SOCK_STREAM
        ):
            try:
                with socket.socket(family, kind) as probe:
                    probe.bind(address)
            except OSError:
                continue
            return True
        return False

    def has_route(self, route: str) -> bool:
        try:
            self.get(route)
        except StatusError as error:
            if error.status != 404:
                raise
            return False
        return True

    def get(self, route: str, **query: Any) -> Any:
        return self._request("GET", route, query, None, self._api_key, self.timeout)

    def post(
        self,
        route: str,
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        admin: bool = False,
        grace: float = 0,
    ) -> Any:
        """`grace` is extra time to wait, so that a server can report a timeout of its own."""
        key = self._admin_api_key if admin else self._api_key
        content = json.dumps(body or {}).encode()
        return self._request("POST", route, query, content, key, self.timeout + grace)

    def _request(
        self,
        method: str,
        route: str,
        query: Mapping[str, Any] | None,
        content: bytes | None,
        key: str | None,
        timeout: float,
    ) -> Any:
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        target = self._prefix + route + (f"?{urlencode(query, doseq=True)}" if query else "")
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=timeout)
        try:
            connection.request(method, target, content, headers)
            response = connection.getresponse()
            reply = _decode(response.read())
        except TimeoutError:
            raise EngineError(
                f"{self.url}{route} gave no answer within the timeout of {timeout:g} s"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"{self.url}{route} cannot be reached: {error}") from error
        finally:
            connection.close()
        if response.status == 200:
            return reply
        reason = _reason(reply)[:_LONGEST_REASON] or response.reason
        hint = " (check api_key and admin_api_key)" if response.status == 401 else ""
        refusal = StatusError(f"{self.url}{route} answered {response.status}: {reason}{hint}")
        refusal.status = response.status
        raise refusal


def _clean_key(name: str, key: str | None) -> str | None:
    # A key read from a file ends in a newline; http.client would quote a bad one in its error.
    key = key and key.strip()
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError(f"{name} may hold only printable ASCII characters")
    return key


def _decode(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace")


def _reason(reply: Any) -> str:
    """The text in any of the envelopes that the servers put errors in."""
    if isinstance(reply, dict):
        for key in ("error", "message", "detail"):
            if reply.get(key):
                return _reason(reply[key])
    return str(reply).strip()
