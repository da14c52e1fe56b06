"""Every answer in an SQLite file, found again by its query's content. See docs/format.md."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128_digest

from headwise.arrays import Array
from headwise.errors import CheckpointError
from headwise.oracle.packing import pack, unpack

APPLICATION = int.from_bytes(b"hdws")
VERSION = 1
FLUSH = 60  # seconds between waits for the disk, and so the most work that a power cut loses
SPOT_CHECK = "witness "  # how the file format starts the name of a spot check
SCHEMA = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL, checksum BLOB NOT NULL)",
    "CREATE TABLE batches (id INTEGER PRIMARY KEY, outputs INTEGER NOT NULL,"
    " keys BLOB NOT NULL, answers BLOB NOT NULL, checksum BLOB NOT NULL)",
)


def keys_of(X: Array) -> Array:
    rows: Any = np.ascontiguousarray(X, "<f8").reshape(len(X), -1)
    return np.frombuffer(b"".join(map(xxh3_128_digest, rows)), "S16")


class Checkpoint:
    """Open and locked, within `with`. Opening an old file writes nothing to it."""

    def __init__(self, path: str | os.PathLike[str], problem: str, dim: int, seed: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {path!r}")
        self.path, self._wanted = Path(path), {"problem": problem, "dim": dim, "seed": seed}
        self.facts: dict[str, Any] = {}
        self._logging, self._flush_at = False, time.monotonic() + FLUSH
        self._batch = lru_cache(4)(self._read_batch)

    def __enter__(self) -> Self:
        with self._reporting():
            self._db = sqlite3.connect(self.path.absolute(), timeout=0, isolation_level=None)
        try:
            with self._reporting():
                self._open()
        except BaseException:
            self._db.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._logging:
            with suppress(sqlite3.Error):  # on a full disk the log stays, and nothing is lost
                self._db.execute("PRAGMA journal_mode = DELETE")
        self._db.close()

    @property
    def seed(self) -> int:
        return int(self.facts["seed"])

    def note(self, name: str, value: object) -> None:
        """Keep a fact, unless there is one of that name."""
        if name not in self.facts:
            text = json.dumps(value)
            with self._reporting():
                self._db.execute(
                    "INSERT INTO facts VALUES (?, ?, ?)", (name, text, _checksum(name, text))
                )
            self.facts[name] = value

    def add(self, keys: Array, answers: Array) -> None:
        row = answers.shape[1], keys.tobytes(), pack(answers)
        with self._reporting():
            if not self._logging:  # a write-ahead log needs no wait for the disk on each batch
                self._db.execute("PRAGMA journal_mode = WAL")
                self._logging = True
            self._db.execute(
                "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?)", (*row, _checksum(*row))
            )
            if self._flush_at <= time.monotonic():
                # Left alone, SQLite waits for the disk only when its log reaches 1,000 pages.
                self._db.execute("PRAGMA synchronous = NORMAL")
                self._db.execute("PRAGMA wal_checkpoint").fetchone()
                self._flush_at = time.monotonic() + FLUSH

    def forget(self) -> None:
        """Drop every answer, and keep the problem and the seed."""
        with self._reporting():
            self._db.executescript(
                "BEGIN; DELETE FROM batches;"
                f" DELETE FROM facts WHERE name LIKE '{SPOT_CHECK}%'; COMMIT"
            )
            self.facts = {}
            self._load()

    def recall(self, keys: Array) -> Iterator[tuple[Array, Array]]:
        """Rows of `keys`, and their answers from earlier runs.

        A query asked twice gets the two answers that it got before, and after that a new one.
        """
        if not len(self._keys):
            return
        first, last = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        rows = np.flatnonzero(first < last)
        rows = rows[np.argsort(first[rows], kind="stable")]
        earlier = np.arange(len(rows)) - np.searchsorted(first[rows], first[rows])
        places = first[rows] + self._used[first[rows]] + earlier
        left = places < last[rows]
        rows, numbers = rows[left], self._order[places[left]]
        np.add.at(self._used, first[rows], 1)
        batches = np.searchsorted(self._starts, numbers, "right") - 1
        for batch in np.unique(batches).tolist():
            own = batches == batch
            yield rows[own], self._batch(batch + 1)[numbers[own] - self._starts[batch]]

    def _open(self) -> None:
        run = self._db.execute
        run("PRAGMA locking_mode = EXCLUSIVE")  # the lock lasts until the file is closed
        run("PRAGMA page_size = 16384")
        run("BEGIN EXCLUSIVE")
        application, version, pages = (
            run(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_count")
        )
        if pages <= 1 and not application and self.path.stat().st_size == 0:
            for statement in (*SCHEMA, f"PRAGMA application_id = {APPLICATION}"):
                run(statement)
            run(f"PRAGMA user_version = {VERSION}")
            for name, value in self._wanted.items():
                self.note(name, value)
        elif application != APPLICATION:
            raise CheckpointError(f"{self.path} is not a headwise checkpoint. Name another file.")
        elif version != VERSION:
            raise CheckpointError(
                f"{self.path} is in format version {version}, and this headwise reads {VERSION}. "
                "Upgrade headwise."
            )
        self._load()
        run("COMMIT")
        # Until its first flush, a new file holds too little to be worth waiting for the disk.
        run(f"PRAGMA synchronous = {'NORMAL' if len(self._keys) else 'OFF'}")

    def _load(self) -> None:
        if self._db.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise self._damaged("SQLite's own check fails")
        for *row, checksum in self._db.execute("SELECT * FROM facts"):
            if _checksum(*row) != checksum:
                raise self._damaged("a fact does not match its checksum")
            self.facts[row[0]] = json.loads(row[1])
        if not self._wanted.keys() <= self.facts.keys():
            raise self._damaged("it does not say what problem it is for")
        for name in ("problem", "dim"):
            if self.facts[name] != self._wanted[name]:
                raise CheckpointError(
                    f"{self.path} is for another problem: its {name} is {self.facts[name]!r}, and "
                    f"this run's is {self._wanted[name]!r}. Name another file."
                )
        parts: list[Array] = []
        for number, *row, checksum in self._db.execute("SELECT * FROM batches ORDER BY id"):
            if _checksum(*row) != checksum or number != len(parts) + 1:
                raise self._damaged(f"batch {len(parts) + 1} does not match its checksum")
            parts.append(np.frombuffer(row[1], "S16"))
        keys = np.concatenate([np.empty(0, "S16"), *parts])
        self._order = np.argsort(keys, kind="stable")
        self._starts = np.cumsum([0, *map(len, parts)])
        self._keys, self._used = keys[self._order], np.zeros(len(keys), np.int32)

    def _read_batch(self, number: int) -> Array:
        query = "SELECT answers, length(keys) / 16, outputs FROM batches WHERE id = ?"
        with self._reporting():
            packed, count, outputs = self._db.execute(query, (number,)).fetchone()
        return unpack(packed, (count, outputs))

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is damaged, or not a checkpoint: {how}. It was left as it is."
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
                raise CheckpointError(f"{self.path} is in use by another run.") from error
            if code.startswith(
                ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")
            ):
                raise CheckpointError(
                    f"Cannot write the checkpoint {self.path}: {error}. The disk may be full, or "
                    "the folder missing or read-only. Mend that, and the same call carries on."
                ) from error
            raise self._damaged(str(error)) from error


def _checksum(*values: object) -> bytes:
    parts = (x if isinstance(x, bytes) else str(x).encode() for x in values)
    return xxh3_128_digest(b"".join(map(xxh3_128_digest, parts)))
