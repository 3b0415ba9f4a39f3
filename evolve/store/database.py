"""One SQLite file: a log of msgpack records, and the long texts that they refer to.

It has no write-ahead log, so whatever was committed is in that file alone, however a run ends.
"""

import fcntl
import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar, cast

import msgspec
from msgspec import msgpack

from evolve.core.errors import RunInProgress, UsageError, damaged
from evolve.core.records import STORED_KINDS, Bench, Problem, Record, Setup, TextId
from evolve.store import run_dirs
from evolve.store.migrations import migrate
from evolve.store.subjects import subjects

Kind = TypeVar("Kind", Problem, Setup, Bench)

FILE_NAME = "campaign.db"
FORMAT_VERSION = 4
_APPLICATION_ID = int.from_bytes(b"evlv")
_IS_RARE = "kind IN ('Problem', 'Setup', 'Bench')"  # SQLite uses a partial index only for these very words
_SCHEMA = (
    "CREATE TABLE log (seq INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, body BLOB NOT NULL)",
    f"CREATE INDEX rare ON log (kind) WHERE {_IS_RARE}",
    "CREATE TABLE texts (id TEXT PRIMARY KEY, body BLOB NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
# The index of subjects is brought up to date in batches, which costs the loop far less than row by row.
_INDEX_EVERY = 4096
_INDEX_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS subjects (id TEXT, seq INTEGER, PRIMARY KEY (id, seq)) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS batches (last_seq INTEGER PRIMARY KEY)",
)
_DECODERS = {name: msgpack.Decoder(kind) for kind, name in STORED_KINDS.items()}
_DISK_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
_ROWS_AT_ONCE = 2000
_COMPRESSION = 2  # of 9; the default takes much longer, and saves little


class Store:
    """A campaign's append-only database. Use it as a context manager."""

    def __init__(self, folder: Path, mode: str) -> None:
        self.folder = folder
        self._path = folder / FILE_NAME
        self._version = FORMAT_VERSION
        with self._explained():
            uri = f"{self._path.resolve().as_uri()}?mode={mode}"
            self._db = sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)
        self._db.text_factory = bytes.decode  # so that damaged text raises an error of its own type

    @staticmethod
    def exists(folder: Path) -> bool:
        """Return whether a folder holds a campaign."""
        return (folder / FILE_NAME).is_file()

    @classmethod
    def create(cls, folder: Path, *first: Record) -> None:
        """Make a campaign with its first records. The file appears whole or not at all."""
        with TemporaryDirectory(dir=folder, prefix=".new-") as draft:
            with cls(Path(draft), "rwc") as store, store.transaction():
                for statement in _SCHEMA:
                    store._db.execute(statement)
                store.append(*first)
            Path(draft, FILE_NAME).rename(folder / FILE_NAME)

    @classmethod
    def open(cls, folder: Path, *, write: bool = False) -> Self:
        """Open the campaign in a folder, or raise UsageError with the reason."""
        if folder.name == FILE_NAME and folder.is_file():
            raise UsageError(f"name the campaign's folder, {folder.parent}, and not the file in it")
        if not cls.exists(folder):
            raise UsageError(f"there is no campaign in {folder}; {run_dirs.advice(folder)}")
        # A reader may have to roll back what a killed writer left, so it too asks for write access.
        store = cls(folder, "rw" if write or os.access(folder / FILE_NAME, os.W_OK) else "ro")
        try:
            store._check_format()
        except UsageError:
            store._db.close()
            raise
        if write:
            store._leave_write_ahead_mode()
        return store

    def _check_format(self) -> None:
        with self._explained():
            [application] = self._db.execute("PRAGMA application_id").fetchone()
            [version] = self._db.execute("PRAGMA user_version").fetchone()
        if application != _APPLICATION_ID:
            raise UsageError(f"{self._path} is not a campaign of evolve")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self._path} has format {version}, newer than {FORMAT_VERSION}; upgrade evolve"
            )
        self._version = version

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def _leave_write_ahead_mode(self) -> None:
        """Fold in the write-ahead log that a killed run of format 3 or earlier leaves beside the file."""
        with suppress(sqlite3.OperationalError):  # another process has it open, and the next writer will
            self._db.execute("PRAGMA journal_mode = DELETE")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's writes all or nothing, with no other writer meanwhile. These can nest."""
        if self._db.in_transaction:
            yield
            return
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def append(self, *records: Record) -> None:
        """Add records to the log in one transaction."""
        with self.transaction():
            if self._version < FORMAT_VERSION:
                # Later formats only add to the first, but an older release must know to refuse them.
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for record in records:
                row = time.time(), STORED_KINDS[type(record)], msgpack.encode(record)
                seq = self._db.execute("INSERT INTO log VALUES (NULL, ?, ?, ?)", row).lastrowid
                if seq and seq % _INDEX_EVERY == 0:
                    self._index_up_to(seq)

    def _index_up_to(self, last: int) -> None:
        for statement in _INDEX_SCHEMA:
            self._db.execute(statement)
        rows = (
            (subject, seq)
            for seq, record in self.read(after=self.indexed_to())
            for subject in subjects(record)
        )
        self._db.executemany("INSERT OR IGNORE INTO subjects VALUES (?, ?)", rows)
        self._db.execute("INSERT INTO batches VALUES (?)", (last,))

    def read(self, after: int = 0) -> Iterator[tuple[int, Record]]:
        """Yield the records that follow a sequence number, each with its own."""
        return ((seq, record) for seq, _, record in self.read_dated(after))

    def read_dated(self, after: int = 0) -> Iterator[tuple[int, float, Record]]:
        """Yield what `read` does, with Unix times. Rows come in batches, since a reader blocks writers."""
        query = f"SELECT * FROM log WHERE seq > ? ORDER BY seq LIMIT {_ROWS_AT_ONCE}"
        with self._explained():
            while rows := self._db.execute(query, (after,)).fetchall():
                for seq, at, kind, body in rows:
                    if seq != after + 1:
                        raise damaged(self._path, f"record {after + 1} is missing")
                    after = seq
                    yield seq, at, self._decode(kind, body)
                if len(rows) < _ROWS_AT_ONCE:
                    return

    def _decode(self, kind: str, body: bytes) -> Record:
        try:
            return migrate(_DECODERS[kind].decode(body))
        except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise damaged(self._path, f"a record cannot be read ({error})") from None

    def _only_value(self, query: str, *parameters: object) -> Any:
        with self._explained():
            if not (rows := self._db.execute(query, parameters).fetchall()):
                raise damaged(self._path, "a record or a text is missing")
        return rows[0][0]

    def indexed_to(self) -> int:
        """Return the last sequence number in the index of subjects; 0 if there is no index yet."""
        with self._explained():
            if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'batches'").fetchone():
                return 0
            return int(self._db.execute("SELECT max(last_seq) FROM batches").fetchone()[0] or 0)

    def about(self, subject: str, last: int) -> list[tuple[int, Record]]:
        """Return the indexed records about an attempt or a candidate, up to a sequence number."""
        query = "SELECT seq, kind, body FROM subjects JOIN log USING (seq) WHERE id = ? AND seq <= ?"
        with self._explained():
            rows = self._db.execute(query, (subject, last))
            return [(seq, self._decode(kind, body)) for seq, kind, body in rows]

    def subjects_starting(self, prefix: str) -> list[str]:
        """Return the indexed ids that start with a prefix."""
        query = "SELECT DISTINCT id FROM subjects WHERE id >= ?1 AND id < ?1 || '~'"
        with self._explained():
            return [
                subject for [subject] in self._db.execute(query, (prefix.encode(errors="replace").decode(),))
            ]

    def latest(self, kind: type[Kind]) -> Kind:
        """Return the last record of a kind that every campaign has."""
        query = f"SELECT body FROM log WHERE {_IS_RARE} AND kind = ? ORDER BY seq DESC LIMIT 1"
        return cast(Kind, self._decode(STORED_KINDS[kind], self._only_value(query, STORED_KINDS[kind])))

    def created_at(self) -> float:
        """Return the time of the first record, which identifies a campaign wherever it is copied to."""
        return float(self._only_value("SELECT at FROM log WHERE seq = 1"))

    def put_text(self, text: str) -> TextId:
        """Store a source, prompt or reply once, and return its key."""
        data = text.encode(errors="replace")
        key = TextId(hashlib.sha256(data).hexdigest()[:24])
        with self.transaction():
            self._db.execute(
                "INSERT OR IGNORE INTO texts VALUES (?, ?)", (key, zlib.compress(data, _COMPRESSION))
            )
        return key

    def text(self, key: TextId) -> str:
        """Return a stored text."""
        try:
            return zlib.decompress(self._only_value("SELECT body FROM texts WHERE id = ?", key)).decode()
        except (zlib.error, TypeError) as error:
            raise damaged(self._path, f"a text cannot be read ({error})") from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:  # in a column, or in SQLite's message about a damaged schema
            raise damaged(self._path, "its tables cannot be read") from error
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise damaged(self._path, str(error)) from error
            if getattr(error, "sqlite_errorname", "") in _DISK_FULL:
                raise UsageError(
                    f"cannot write {self._path}: the disk or its quota seems to be full ({error}); "
                    "what was stored is whole, so make room and run again"
                ) from error
            raise UsageError(f"cannot use {self._path}: {error}") from error


@contextmanager
def hold_for_run(folder: Path) -> Iterator[None]:
    """Keep a second run out of a folder. The lock ends with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunInProgress(f"another `evolve run` is working in {folder}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. SQLite still orders the writers.
        yield
    finally:
        os.close(descriptor)
