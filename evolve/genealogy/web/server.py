"""The dashboard: serves the page, and the campaign as it grows. It only reads."""

import errno
import gzip
import ipaddress
import socket
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from msgspec import json

from evolve.core.errors import UsageError
from evolve.core.records import Start
from evolve.genealogy.log import transcript
from evolve.genealogy.web.chronicle import Chronicle
from evolve.genealogy.web.document import document
from evolve.genealogy.web.overview import overview
from evolve.store import Store

_USUAL_PORT = 8765
_SILENCE = 60  # seconds; a run writes far more often, so after this it must have been killed
_REST = 10  # times the cost of an overview passes before the next, so that the run keeps its cores


class Dashboard(ThreadingHTTPServer):
    def __init__(self, folder: Path, host: str, port: int) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._chronicle = Chronicle()
        self._campaign = 0.0  # when it was created
        self._latest = "", b""  # the overview's version, and itself
        self._next_look = 0.0
        self.overview()
        self.page = gzip.compress(document({}).encode())
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        address = str(self.server_address[0])
        self.is_private = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.server_port}/"

    @classmethod
    def open(cls, folder: Path, host: str, port: int | None) -> Self:
        try:
            return cls(folder, host, _USUAL_PORT if port is None else port)
        except OSError as error:
            if port is None and error.errno == errno.EADDRINUSE:
                return cls.open(folder, host, 0)
            raise UsageError(
                f"cannot listen on {host}, port {port or _USUAL_PORT}: {error.strerror}"
            ) from None

    def overview(self) -> tuple[str, bytes]:
        """The store is open only meanwhile, so that a run can fold its log in when it ends."""
        with self._lock:
            if time.monotonic() >= self._next_look:
                with Store.open(self._folder) as store:
                    self._refresh(store)
            return self._latest

    def attempt(self, id: str) -> bytes | None:
        with self._lock, Store.open(self._folder) as store:
            history = self._chronicle.history
            plan = history.plans.get(id)
            return gzip.compress(json.encode(transcript(store, history, plan))) if plan else None

    def _refresh(self, store: Store) -> None:
        if (created := store.created_at()) != self._campaign:
            self._chronicle, self._campaign = Chronicle(), created
        chronicle = self._chronicle
        chronicle.catch_up(store)
        running = (
            isinstance(chronicle.history.phase, Start) and time.time() < chronicle.last_written + _SILENCE
        )
        if (version := f"{created}-{chronicle.seen}-{running}") != self._latest[0]:
            began = time.monotonic()
            data = overview(store, chronicle) | {"version": version, "running": running}
            self._latest = version, gzip.compress(json.encode(data), compresslevel=1)
            self._next_look = time.monotonic() + _REST * (time.monotonic() - began)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        with suppress(ConnectionError):
            try:
                self._answer()
            except UsageError as error:
                self._send(
                    gzip.compress(str(error).encode(errors="replace")), "text/plain", HTTPStatus.CONFLICT
                )

    def _answer(self) -> None:
        if self.server.is_private and not _is_local(self.headers.get("Host", "")):
            return self.send_error(HTTPStatus.FORBIDDEN, "Ask for localhost or 127.0.0.1")
        match self.path.partition("?")[0].split("/")[1:]:
            case [""]:
                return self._send(self.server.page, "text/html")
            case ["overview", known]:
                version, body = self.server.overview()
                return self._send(gzip.compress(b"null") if known == version else body, "application/json")
            case ["attempt", id] if found := self.server.attempt(id):
                return self._send(found, "application/json")
        return self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, gzipped: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        accepts = "gzip" in self.headers.get("Accept-Encoding", "")
        body = gzipped if accepts else gzip.decompress(gzipped)
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if accepts:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """A line for each poll would bury the address."""


def _is_local(host: str) -> bool:
    """A site could point a name of its own at this machine, and read the campaign through the browser."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
