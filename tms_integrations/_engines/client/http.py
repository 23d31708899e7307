"""JSON over HTTP to one engine's server."""

import contextlib
import http.client
import json
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

from tms_integrations._engines.client.cancelling import cancellable
from tms_integrations._engines.client.protocol import EngineError, NoAnswerError, NotAllowedError
from tms_integrations._engines.wording import printable

T = TypeVar("T")

_EXCERPT = 200


class StatusError(EngineError):
    """The server answered with something other than success."""

    status = 0


class _KeyRefusedError(StatusError, NotAllowedError):
    pass


def field(name: str, kind: type[T]) -> Callable[[Any], T]:
    """A `read` function for a reply that is an object with this field."""

    def read(reply: Any) -> T:
        if not isinstance(value := reply[name], kind):
            raise TypeError(name)
        return value

    return read


def nothing(reply: Any) -> None:
    """A `read` function for a reply that is empty."""
    if reply not in (None, ""):
        raise ValueError(reply)


class Server:
    """Talks straight to the server: no proxy and no redirect ever sees a key or a handle.

    Each call takes `read`, a function that picks what the caller needs from the decoded reply. If
    it fails, the reply is reported as one that the engine would not have sent.
    """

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

    def own_address(self) -> str:
        """The address of this host from which connections to the server come."""
        try:
            with socket.create_connection((self._host, self._port), self.timeout) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            raise NoAnswerError(f"{self.url} cannot be reached: {printable(str(error))}") from None

    def has_route(self, route: str, read: Callable[[Any], object]) -> bool:
        try:
            self.get(route, read)
        except StatusError as error:
            if error.status != 404:
                raise
            return False
        return True

    def get(self, route: str, read: Callable[[Any], T], **query: Any) -> T:
        status, reply = self._request("GET", route, query, None, self._api_key, self.timeout)
        return self._checked(route, status, reply, read)

    def post(
        self,
        route: str,
        read: Callable[[Any], T],
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        admin: bool = False,
        grace: float = 0,
    ) -> T:
        """`grace` is extra time to wait, so that a server can report a timeout of its own."""
        key = self._admin_api_key if admin else self._api_key
        content = json.dumps(body or {}).encode()
        status, reply = self._request("POST", route, query, content, key, self.timeout + grace)
        return self._checked(route, status, reply, read)

    def _request(
        self,
        method: str,
        route: str,
        query: Mapping[str, Any] | None,
        content: bytes | None,
        key: str | None,
        timeout: float,
    ) -> tuple[int, Any]:
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        target = self._prefix + route + (f"?{urlencode(query, doseq=True)}" if query else "")
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=timeout)
        hang_up = _HangUp()
        # A socket's timeout starts again with every byte, so it does not bound a slow reply.
        deadline = threading.Timer(timeout, hang_up)
        deadline.daemon = True
        try:
            with cancellable(hang_up):
                deadline.start()
                connection.connect()
                hang_up.attach(connection.sock)
                connection.request(method, target, content, headers)
                with connection.getresponse() as response:
                    reply = response.status, _decode(response.read())
            if not hang_up.called:
                return reply
        except (OSError, http.client.HTTPException) as error:
            if not (hang_up.called or isinstance(error, TimeoutError)):
                reason = printable(str(error))
                raise NoAnswerError(f"{self.url}{route} cannot be reached: {reason}") from None
        finally:
            deadline.cancel()
            connection.close()
        raise NoAnswerError(f"{self.url}{route} gave no answer within the timeout of {timeout:g} s")

    def _checked(self, route: str, status: int, reply: Any, read: Callable[[Any], T]) -> T:
        place = f"{self.url}{route}"
        if status != 200:
            reason = printable(_reason(reply)) or http.client.responses.get(status, "")
            bad_key = status in (401, 403)
            hint = " (check api_key and admin_api_key)" if bad_key else ""
            kind = _KeyRefusedError if bad_key else StatusError
            refusal = kind(f"{place} answered {status}: {reason}{hint}")
            refusal.status = status
            raise refusal
        if isinstance(reply, dict) and (reply.get("success") is False or reply.get("error")):
            raise EngineError(f"{place} reported a failure: {printable(_reason(reply))}")
        try:
            return read(reply)
        except (LookupError, TypeError, ValueError, AttributeError):
            text = reply if isinstance(reply, str) else json.dumps(reply)
            raise EngineError(
                f"{place} gave an answer that is not the engine's. Is another server or a proxy "
                f"at that address? The answer starts with: {printable(text[:_EXCERPT])}"
            ) from None


class _HangUp:
    """Call it from any thread to end the reading and writing of a socket, now or once attached."""

    def __init__(self) -> None:
        self.called = False
        self._socket: socket.socket | None = None

    def attach(self, connected: socket.socket) -> None:
        self._socket = connected
        if self.called:
            self()

    def __call__(self) -> None:
        self.called = True
        if self._socket:
            with contextlib.suppress(OSError):  # It is closed already.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def _clean_key(name: str, key: str | None) -> str | None:
    # A key read from a file ends in a newline; http.client would quote a bad one in its error.
    key = key and key.strip()
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError(f"{name} may hold only printable ASCII characters")
    return key


def _decode(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def _reason(reply: Any) -> str:
    """The text in any of the envelopes that the servers put errors in."""
    if isinstance(reply, dict):
        for key in ("error", "message", "detail"):
            if reply.get(key):
                return _reason(reply[key])
    return str(reply).strip()
