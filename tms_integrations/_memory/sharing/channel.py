"""The Unix socket between an owner and a holder: JSON messages, some with descriptors."""

import array
import json
import os
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from tms_integrations._native import abi

Message = dict[str, Any]

ITEMS_PER_MESSAGE = 256
_MESSAGE_BYTES = 1 << 16  # which is over 200 for each item
_TIMEOUT_SECONDS = 120
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_EXTRA_BYTES = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(abi.MAX_EXPORTS * 4)


def _new_socket() -> socket.socket:
    fresh = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    fresh.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    return fresh


def _address(owner: str) -> str:
    """An abstract address, which is no file, and goes with its process."""
    return f"\0tms-integrations-sharing-{owner}"


def listen(owner: str) -> socket.socket:
    listener = _new_socket()
    listener.bind(_address(owner))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


class Channel:
    """One end of a connection to a process of the same user. Every failure is an OSError."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.settimeout(_TIMEOUT_SECONDS)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            self._check_peer(
                connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
        except OSError:
            connected.close()
            raise

    def _check_peer(self, credentials: bytes) -> None:
        """Each message is checked too, because in some sandboxes SO_PEERCRED names the caller."""
        self.pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user not in os.getresuid():
            raise PermissionError(f"it belongs to user {user}, and this one to {os.geteuid()}")

    @classmethod
    def connect(cls, owner: str) -> "Channel":
        fresh = _new_socket()
        try:
            fresh.connect(_address(owner))
        except OSError:
            fresh.close()
            raise
        return cls(fresh)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        data = json.dumps(message).encode()
        self.socket.sendmsg([data], rights if descriptors else [], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Message, list[int]]:
        """The caller closes the descriptors. Some are missing if this process has too many open."""
        data, extras, *_ = self.socket.recvmsg(
            _MESSAGE_BYTES, _EXTRA_BYTES, socket.MSG_CMSG_CLOEXEC
        )
        if not data:
            raise ConnectionResetError("it has ended")
        by_kind = {kind: raw for _, kind, raw in extras}
        descriptors = array.array("i", by_kind.get(socket.SCM_RIGHTS, b"")).tolist()
        try:
            self._check_peer(by_kind[socket.SCM_CREDENTIALS])
            return json.loads(data), descriptors
        except BaseException:
            close_all(descriptors)
            raise


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
