"""One SQLite file: a log of msgpack records, and the long texts that they refer to."""

import fcntl
import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar, get_args

from msgspec import msgpack

from evolve import parts
from evolve.errors import UsageError
from evolve.records import Bench, Problem, Record, Setup, TextId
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
_DECODERS = {kind.__name__: msgpack.Decoder(kind) for kind in get_args(Record)}
_DISK_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
# A write-ahead log needs shared memory, which these do not give across machines.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "9p", "fuse")


class Store:
    """Use as a context manager. Nothing in it is ever changed or deleted."""

    def __init__(self, folder: Path, mode: str) -> None:
        self.folder = folder
        self._path = folder / FILE_NAME
        self._writable = mode != "ro"
        self._version = FORMAT_VERSION
        with self._explained():
            uri = f"{self._path.resolve().as_uri()}?mode={mode}"
            self._db = sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / FILE_NAME).is_file()

    @classmethod
    def create(cls, folder: Path, *first: Record) -> None:
        """The file appears whole or not at all, so a kill here leaves no half-made campaign."""
        draft = folder / ".draft"
        draft.mkdir(exist_ok=True)
        for leftover in draft.iterdir():
            leftover.unlink()
        with cls(draft, "rwc") as store, store.transaction():
            for statement in _SCHEMA:
                store._db.execute(statement)
            store.append(*first)
        (draft / FILE_NAME).rename(folder / FILE_NAME)
        draft.rmdir()

    @classmethod
    def open(cls, folder: Path, *, write: bool = False) -> Self:
        if folder.name == FILE_NAME and folder.is_file():
            raise UsageError(f"name the campaign's folder, {folder.parent}, and not the file in it")
        if not cls.exists(folder):
            raise UsageError(f"there is no campaign in {folder}; {parts.advice(folder)}")
        # A reader may have to roll back what a killed writer left, so it too asks for write access.
        store = cls(folder, "rw" if write or os.access(folder / FILE_NAME, os.W_OK) else "ro")
        store._writable = write
        try:
            store._check_format()
        except UsageError:
            store._db.close()
            raise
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
        # Folding the write-ahead log in leaves one file, which can be read even from read-only media.
        # That fails while another process has it open, and the last one to close folds it then.
        with closing(self._db), suppress(sqlite3.OperationalError):
            if self._writable:
                self._db.execute("PRAGMA busy_timeout = 200")
                self._db.execute("PRAGMA journal_mode = DELETE")

    def share(self) -> None:
        """Let readers work beside a long run without waiting for it."""
        if not _file_system(self._path).startswith(_NETWORK_FILE_SYSTEMS):
            with self._explained():
                self._db.execute("PRAGMA journal_mode = WAL")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing, with no other writer meanwhile. An inner one joins the outer."""
        if self._db.in_transaction:
            yield
            return
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def append(self, *records: Record) -> None:
        with self.transaction():
            if self._version < FORMAT_VERSION:
                # Later formats only add to the first, but an older release must know to refuse them.
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for record in records:
                row = time.time(), type(record).__name__, msgpack.encode(record)
                seq = self._db.execute("INSERT INTO log VALUES (NULL, ?, ?, ?)", row).lastrowid
                if seq and seq % _INDEX_EVERY == 0:
                    self._index_up_to(seq)

    def _index_up_to(self, last: int) -> None:
        for statement in _INDEX_SCHEMA:
            self._db.execute(statement)
        rows = ((one, seq) for seq, record in self.read(after=self.indexed_to()) for one in subjects(record))
        self._db.executemany("INSERT OR IGNORE INTO subjects VALUES (?, ?)", rows)
        self._db.execute("INSERT INTO batches VALUES (?)", (last,))

    def read(self, after: int = 0) -> Iterator[tuple[int, Record]]:
        """The records that follow a sequence number, each with its own."""
        with self._explained():
            for seq, kind, body in self._db.execute(
                "SELECT seq, kind, body FROM log WHERE seq > ?", (after,)
            ):
                yield seq, _DECODERS[kind].decode(body)

    def read_dated(self, after: int = 0) -> Iterator[tuple[int, float, Record]]:
        """Like `read`, with the Unix time of each."""
        with self._explained():
            for seq, at, kind, body in self._db.execute("SELECT * FROM log WHERE seq > ?", (after,)):
                yield seq, at, _DECODERS[kind].decode(body)

    def indexed_to(self) -> int:
        """The last sequence number in the index of subjects; 0 if there is no index yet."""
        with self._explained():
            if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'batches'").fetchone():
                return 0
            return int(self._db.execute("SELECT max(last_seq) FROM batches").fetchone()[0] or 0)

    def about(self, subject: str, last: int) -> list[tuple[int, Record]]:
        query = "SELECT seq, kind, body FROM subjects JOIN log USING (seq) WHERE id = ? AND seq <= ?"
        with self._explained():
            rows = self._db.execute(query, (subject, last))
            return [(seq, _DECODERS[kind].decode(body)) for seq, kind, body in rows]

    def subjects_starting(self, prefix: str) -> list[str]:
        query = "SELECT DISTINCT id FROM subjects WHERE id >= ?1 AND id < ?1 || '~'"
        with self._explained():
            return [one for [one] in self._db.execute(query, (prefix.encode(errors="replace").decode(),))]

    def latest(self, kind: type[Kind]) -> Kind:
        """The last record of a kind that every campaign has."""
        query = f"SELECT body FROM log WHERE {_IS_RARE} AND kind = ? ORDER BY seq DESC LIMIT 1"
        with self._explained():
            [body] = self._db.execute(query, (kind.__name__,)).fetchone()
        return msgpack.decode(body, type=kind)

    def created_at(self) -> float:
        """Tells one campaign from another, wherever it is copied to."""
        with self._explained():
            return float(self._db.execute("SELECT at FROM log WHERE seq = 1").fetchone()[0])

    def put_text(self, text: str) -> TextId:
        data = text.encode(errors="replace")
        key = TextId(hashlib.sha256(data).hexdigest()[:24])
        with self.transaction():
            self._db.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", (key, zlib.compress(data)))
        return key

    def text(self, key: TextId) -> str:
        with self._explained():
            [body] = self._db.execute("SELECT body FROM texts WHERE id = ?", (key,)).fetchone()
        return zlib.decompress(body).decode()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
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
            raise UsageError(f"another `evolve run` is working in {folder}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. SQLite still orders the writers.
        yield
    finally:
        os.close(descriptor)


def _file_system(path: Path) -> str:
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    kinds = {Path(point.replace(r"\040", " ")): kind for _, point, kind, *_ in mounts}
    return next((kinds[folder] for folder in path.resolve().parents if folder in kinds), "")
