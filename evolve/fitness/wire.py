"""msgpack messages, with file descriptors, over a Unix socket."""

import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import msgpack

Message = dict[str, Any]
_HEADER = struct.Struct("!I")
_LARGEST_MESSAGE = 64 << 20


class Disconnected(Exception):
    """The other end is gone, or sent something that is not a message."""


class Channel:
    def __init__(self, connection: socket.socket | int) -> None:
        self._socket = socket.socket(fileno=connection) if isinstance(connection, int) else connection
        self._socket.set_inheritable(False)

    def send(self, message: Message, descriptors: Sequence[int] = (), timeout: float | None = None) -> None:
        body = msgpack.packb(message, unicode_errors="replace")
        try:
            self._socket.settimeout(timeout)
            socket.send_fds(self._socket, [_HEADER.pack(len(body))], descriptors)
            self._socket.sendall(body)
        except OSError as error:
            raise Disconnected from error

    def receive(self, timeout: float | None = None, descriptors: list[int] | None = None) -> Message:
        """Wait for a message. File descriptors are accepted only where a list is given to hold them."""
        deadline = None if timeout is None else time.monotonic() + timeout
        [size] = _HEADER.unpack(self._read(_HEADER.size, deadline, descriptors))
        if size > _LARGEST_MESSAGE:
            raise Disconnected
        try:
            message = msgpack.unpackb(self._read(size, deadline, None))
        except (ValueError, TypeError) as error:
            raise Disconnected from error
        if not isinstance(message, dict):
            raise Disconnected
        return message

    def wait_readable(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll(seconds * 1000)

    def _read(self, size: int, deadline: float | None, descriptors: list[int] | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            try:
                self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
                if descriptors is None:
                    part = self._socket.recv(size - len(data))
                else:
                    part, received, _, _ = socket.recv_fds(self._socket, size - len(data), 4)
                    descriptors += received
            except TimeoutError:
                raise
            except OSError as error:
                raise Disconnected from error
            if not part:
                raise Disconnected
            data += part
        return bytes(data)

    def close(self) -> None:
        self._socket.close()
