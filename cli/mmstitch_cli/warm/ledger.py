"""The report, with an index on disk, so that memory does not grow with the number of images."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, Self

from mmstitch.errors import SetupError
from mmstitch_cli.warm.items import ReportLine, Status

_DELETE_EARLIER = "DELETE FROM lines INDEXED BY earlier WHERE is_earlier"


class Ledger:
    """The latest line for each source and ID. Lines are appended at once, so a kill loses none.

    Several rows of a data set may name one file, and each row's ID gets a line.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: IO[str] | None = None
        self._lock = threading.Lock()
        with self._locked():
            self._index = sqlite3.connect("", check_same_thread=False)  # a temporary file
            self._index.executescript(
                "CREATE TABLE lines (source TEXT, id TEXT, archive TEXT, line TEXT, is_unread,"
                " is_earlier, PRIMARY KEY (source, id));"  # is_earlier: it is an earlier run's
                "CREATE INDEX earlier ON lines (source) WHERE is_earlier;"
                "CREATE INDEX members ON lines (archive);"
                "CREATE TABLE seen (sha256 TEXT PRIMARY KEY);"
            )

    def __enter__(self) -> Self:
        with self._locked():
            if self._path:
                if self._path.is_file():
                    self._load(self._path)
                    self._rewrite(self._path)
                self._file = self._path.open("a", encoding="utf-8", buffering=1)
        return self

    def __exit__(self, *_: object) -> None:
        with self._locked(), closing(self._index):
            if self._path and self._file:
                self._file.close()
                if self._path.is_file():  # and not a pipe
                    self._rewrite(self._path)

    def forget_failures(self, source: str) -> None:
        """As a folder, list or archive is reread, drop earlier runs' word that it is unreadable."""
        # A list's bad entries are named "LIST:NUMBER", and ":" sorts just after the digits.
        first_line = _key(f"{source}:1").removesuffix('"')
        past_lines = _key(f"{source}::").removesuffix('"')
        for first, last in ((_key(source), _key(source)), (first_line, past_lines)):
            self._query(f"{_DELETE_EARLIER} AND is_unread AND source BETWEEN ? AND ?", first, last)

    def previous(self, source: str) -> ReportLine | None:
        if not self._path:
            return None
        rows = self._query("SELECT line FROM lines WHERE source = ? LIMIT 1", _key(source))
        return _parse(rows[0][0]) if rows else None

    def members(self, archive: str) -> Iterator[ReportLine]:
        """The lines of an archive's members. One that is rewritten meanwhile still comes once."""
        query = "SELECT line, rowid FROM lines WHERE archive = ? AND rowid > ? ORDER BY 2 LIMIT 256"
        last = 0
        while rows := self._query(query, _key(archive), last):
            yield from (_parse(text) for text, _ in rows)
            last = rows[-1][1]

    def is_first(self, sha256: str) -> bool:
        """True once for each hash."""
        with self._locked():
            inserted = self._index.execute("INSERT OR IGNORE INTO seen VALUES (?)", [sha256])
            return inserted.rowcount > 0

    def record(self, line: ReportLine) -> None:
        with self._locked():
            if self._file:
                print(self._put(line, is_earlier=False), file=self._file)
                # The source may have had other IDs then.
                self._index.execute(f"{_DELETE_EARLIER} AND source = ?", [_key(line.source)])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. A failure of the report or of its index is raised as a SetupError."""
        try:
            with self._lock:
                yield
        except OSError as error:
            raise SetupError(f"cannot use the report {self._path}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise SetupError(
                f"cannot use the run's index, a temporary file: {error}; "
                "set TMPDIR to a folder with room"
            ) from None

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._locked():
            return self._index.execute(query, values).fetchall()

    def _put(self, line: ReportLine, *, is_earlier: bool) -> str:
        text = json.dumps(line.model_dump(exclude_defaults=True))
        is_unread = line.status is Status.FAILED and not (line.sha256 or line.archive)
        own_id = None if line.archive else line.id  # a rerun counts one line for each member
        archive = line.archive and _key(line.archive)
        self._index.execute(
            "INSERT INTO lines VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (source, id) "
            "DO UPDATE SET archive = ?3, line = ?4, is_unread = ?5, is_earlier = ?6",
            [_key(line.source), json.dumps(own_id), archive, text, is_unread, is_earlier],
        )
        return text

    def _load(self, path: Path) -> None:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, start=1):
                try:
                    if text.strip():
                        self._put(_parse(text), is_earlier=True)
                except ValueError:
                    if text.endswith("\n") or not text.startswith('{"version": 1'):
                        raise SetupError(
                            f"will not overwrite {path}: line {number} is not a line of a warm "
                            "report that this version can read"
                        ) from None
                    # What remains is the last line of a run that was killed while writing it.

    def _rewrite(self, path: Path) -> None:
        path = path.resolve()
        draft = path.with_name(f".{path.name}.draft")
        with draft.open("w", encoding="utf-8") as file:
            for (text,) in self._index.execute("SELECT line FROM lines ORDER BY rowid"):
                print(text, file=file)
        draft.replace(path)


def _key(name: str) -> str:
    return json.dumps(name)  # a file's name need not be valid Unicode


def _parse(text: str) -> ReportLine:
    return ReportLine.model_validate(json.loads(text))
