"""Sends typed msgpack messages, with file descriptors, over a Unix socket."""

import operator
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, Generic, TypeVar, get_args

import msgspec

Result = TypeVar("Result")
_HEADER = struct.Struct("!I")
_LARGEST_MESSAGE = 64 << 20


class Message(msgspec.Struct, frozen=True, tag=True):
    """The base of all messages. Each is sent with the name of its class."""


class Done(Message, Generic[Result], frozen=True):
    """The answer to a request that succeeded."""

    result: Result


class Disconnected(Exception):
    """The other end is gone."""


class MalformedMessage(Disconnected):
    """The other end sent something that is not of the expected type."""


def any_subclass(base: type) -> Any:
    """Return the union of a message class's subclasses, as a type to receive."""
    return reduce(operator.or_, base.__subclasses__())


def success_type(request: Message) -> Any:
    """Return `Done[X]` for a request whose class is declared with the result type X, as in `Request[X]`."""
    [result] = get_args(type(request).__orig_bases__[0])  # type: ignore[attr-defined]
    return Done[result]  # type: ignore[valid-type]


def encode(message: object) -> bytes:
    """Return a message as msgpack. A lone surrogate, which UTF-8 cannot hold, becomes a question mark."""
    try:
        return msgspec.msgpack.encode(message, enc_hook=_as_builtin)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_as_builtin)
        return msgspec.msgpack.encode(_without_surrogates(plain))


def _as_builtin(value: object) -> object:
    """Convert an instance of a subclass, such as NumPy's float64, which a problem's inputs may hold."""
    for builtin in (int, float, str):
        if isinstance(value, builtin):
            return builtin(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to another process")


def _without_surrogates(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="replace").decode()
        case dict():
            return dict(map(_without_surrogates, value.items()))
        case list() | tuple():
            return [_without_surrogates(item) for item in value]
    return value


@cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(expected)


class Channel:
    """One end of a connection between two processes."""

    def __init__(self, connection: socket.socket | int) -> None:
        self._socket = socket.socket(fileno=connection) if isinstance(connection, int) else connection
        self._socket.set_inheritable(False)

    @classmethod
    def from_stdin(cls) -> "Channel":
        """Take over the socket that is this process's standard input. Compilers fail if that is closed."""
        connection = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return cls(connection)

    def send(self, message: object, descriptors: Sequence[int] = (), timeout: float | None = None) -> None:
        """Send a message, and copies of any file descriptors."""
        body = encode(message)
        try:
            self._socket.settimeout(timeout)
            socket.send_fds(self._socket, [_HEADER.pack(len(body))], descriptors)
            self._socket.sendall(body)
        except OSError as error:
            raise Disconnected from error

    def receive(
        self, expected: Any, timeout: float | None = None, descriptors: list[int] | None = None
    ) -> Any:
        """Wait for a message of the expected type, which may be a union.

        File descriptors are accepted only if a list is given to hold them.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        [size] = _HEADER.unpack(self._read(_HEADER.size, deadline, descriptors))
        if size > _LARGEST_MESSAGE:
            raise MalformedMessage
        try:
            return _decoder(expected).decode(self._read(size, deadline, None))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise MalformedMessage from error

    def wait_readable(self, seconds: float) -> None:
        """Wait until a message starts to arrive, or the time is up."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll(seconds * 1000)

    def close(self) -> None:
        """Close this end, so that the other one gets `Disconnected`."""
        self._socket.close()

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
