"""Serves the page, and a campaign's data as it grows. It never writes to the campaign."""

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
from evolve.genealogy.web.document import document
from evolve.genealogy.web.overview import overview
from evolve.genealogy.web.timeline import Timeline
from evolve.store import Store

_DEFAULT_PORT = 8765
_MAX_SILENT_SECONDS = 60  # a run writes far more often, so one that is silent for this long was killed
_PAUSE_FACTOR = 10  # after an overview, wait this many times its duration, to leave the cores to the run


class Dashboard(ThreadingHTTPServer):
    """The HTTP server behind `evolve dashboard`."""

    def __init__(self, folder: Path, host: str, port: int) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._timeline = Timeline()
        self._created_at = 0.0  # changes if another campaign takes the folder's place
        self._latest = "", b""  # the overview's version and its gzipped JSON
        self._next_refresh = 0.0
        self.overview()
        self.page = gzip.compress(document({}).encode())
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        address = str(self.server_address[0])
        self.is_private = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.server_port}/"

    @classmethod
    def open(cls, folder: Path, host: str, port: int | None) -> Self:
        """Return a listening server. With no port, it takes the default, or a free one if that is taken."""
        try:
            return cls(folder, host, _DEFAULT_PORT if port is None else port)
        except OSError as error:
            if port is None and error.errno == errno.EADDRINUSE:
                return cls.open(folder, host, 0)
            raise UsageError(
                f"cannot listen on {host}, port {port or _DEFAULT_PORT}: {error.strerror}"
            ) from None

    def overview(self) -> tuple[str, bytes]:
        """Return the overview's version and its gzipped JSON.

        The store is open only during the call, so that a run can checkpoint its write-ahead log when it ends.
        """
        with self._lock:
            if time.monotonic() >= self._next_refresh:
                with Store.open(self._folder) as store:
                    self._refresh(store)
            return self._latest

    def attempt(self, id: str) -> bytes | None:
        """Return an attempt's transcript as gzipped JSON, or None if there is no such attempt."""
        with self._lock, Store.open(self._folder) as store:
            history = self._timeline.history
            plan = history.plans.get(id)
            return gzip.compress(json.encode(transcript(store, history, plan))) if plan else None

    def _refresh(self, store: Store) -> None:
        if (created := store.created_at()) != self._created_at:
            self._timeline, self._created_at = Timeline(), created
        timeline = self._timeline
        timeline.catch_up(store)
        running = (
            isinstance(timeline.history.phase, Start)
            and time.time() < timeline.last_written + _MAX_SILENT_SECONDS
        )
        if (version := f"{created}-{timeline.seen}-{running}") != self._latest[0]:
            began = time.monotonic()
            data = overview(store, timeline) | {"version": version, "running": running}
            self._latest = version, gzip.compress(json.encode(data), compresslevel=1)
            self._next_refresh = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - began)


class _Handler(BaseHTTPRequestHandler):
    """Answers GET requests for the page, the overview and single attempts."""

    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        with suppress(ConnectionError):
            try:
                self._route()
            except UsageError as error:
                self._send(
                    gzip.compress(str(error).encode(errors="replace")), "text/plain", HTTPStatus.CONFLICT
                )

    def _route(self) -> None:
        if self.server.is_private and not _is_local(self.headers.get("Host", "")):
            return self.send_error(HTTPStatus.FORBIDDEN, "Ask for localhost or 127.0.0.1")
        match self.path.partition("?")[0].split("/")[1:]:
            case [""]:
                return self._send(self.server.page, "text/html")
            case ["overview", seen_version]:
                version, body = self.server.overview()
                body = gzip.compress(b"null") if seen_version == version else body
                return self._send(body, "application/json")
            case ["attempt", id] if attempt := self.server.attempt(id):
                return self._send(attempt, "application/json")
        return self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, gzipped: bytes, content_type: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        accepts_gzip = "gzip" in self.headers.get("Accept-Encoding", "")
        body = gzipped if accepts_gzip else gzip.decompress(gzipped)
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if accepts_gzip:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because a line for each poll would scroll the address out of sight."""


def _is_local(host: str) -> bool:
    """Return whether a Host header names this machine.

    This stops DNS rebinding, where a site points its own name here to read the campaign through the browser.
    """
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
