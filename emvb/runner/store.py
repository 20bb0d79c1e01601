"""Finished cells, in SQLite. A batch is one transaction, so a kill leaves no half-written cell."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from emvb.errors import InputError
from emvb.runner.inputs import digest
from emvb.runner.worker import Outcome

_SCHEMA = """
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS cells (code TEXT, cell TEXT, outcome TEXT, PRIMARY KEY (code, cell));
CREATE TABLE IF NOT EXISTS inputs (code TEXT, path TEXT, digest TEXT, UNIQUE (code, path, digest));
"""


@dataclass(frozen=True)
class Store:
    """Outcomes, under the fingerprints of the `code` that made them and of their cells."""

    database: sqlite3.Connection

    def finished(self, code: str) -> dict[str, Outcome]:
        """What this code has already done; nothing if a file that it read has changed since."""
        inputs = self.database.execute("SELECT path, digest FROM inputs WHERE code = ?", [code])
        if any(digest(path) != then for path, then in inputs.fetchall()):
            with self.database:
                self.database.execute("DELETE FROM cells WHERE code = ?", [code])
                self.database.execute("DELETE FROM inputs WHERE code = ?", [code])
        rows = self.database.execute("SELECT cell, outcome FROM cells WHERE code = ?", [code])
        return {cell: Outcome(*json.loads(outcome)) for cell, outcome in rows}

    def keep(self, code: str, outcomes: Mapping[str, Outcome], inputs: Mapping[str, str]) -> None:
        """Failures are left out, so that the next run tries them again."""
        cells = [(code, key, json.dumps(o)) for key, o in outcomes.items() if o.error is None]
        files = [(code, *pair) for pair in inputs.items()]
        with self.database:
            self.database.executemany("INSERT OR REPLACE INTO cells VALUES (?, ?, ?)", cells)
            self.database.executemany("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?)", files)


@contextmanager
def opened(path: Path) -> Iterator[Store]:
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            database.executescript(_SCHEMA)
            yield Store(database)
    except sqlite3.DatabaseError as error:
        remedy = "if the file is damaged, delete it to start afresh"
        raise InputError(f"cannot keep finished cells in {path}: {error}; {remedy}") from error
