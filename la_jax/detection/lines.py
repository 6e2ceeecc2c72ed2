"""The JSON lines, on a stream or in a file."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from tqdm import tqdm

from la_jax.detection.questions import Record
from la_jax.files import cannot_write
from la_jax.runs.journal import Journal, read_journal
from la_jax.runs.ledger import Ledger


class Stream:
    """Stdout, a pipe or a device. It gets every line once and in order."""

    def __init__(self, path: Path | None) -> None:
        self._journal = path and Journal(path)

    def write(self, record: Record) -> None:
        if self._journal:
            self._journal.append(_line(record))
            return
        try:
            tqdm.write(_line(record), sys.stdout, end="")
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(Path("stdout"), error) from error

    def close(self) -> None:
        if self._journal:
            self._journal.close()


class LinesFile:
    """New lines are appended as they come, and `rewrite` puts all in the order of the inputs."""

    def __init__(self, path: Path) -> None:
        self.path, self._ledger = path, Ledger(path.parent)
        self._journal: Journal | None = None

    def append(self, record: Record) -> None:
        """An earlier file is left alone until the first `rewrite`."""
        if self._journal:
            self._journal.append(_line(record))

    def rewrite(
        self, records: Callable[[], Iterable[Record]], note: str, supersedes: Callable[[str], bool]
    ) -> None:
        def were_appended(offset: int) -> bool:
            # A line about an image that has changed since fails this, which only costs a backup.
            unknown = {
                _line(r or {})
                for _, r in read_journal(self.path, offset)
                if "error" not in (r or {})
            }
            return not unknown or not unknown.difference(map(_line, records()))

        with (
            self._ledger.replacing(self.path, note, supersedes, were_appended) as draft,
            draft.open("w", encoding="utf-8", newline="") as file,
        ):
            file.writelines(map(_line, records()))
        self.close()
        self._journal = Journal(self.path)

    def close(self) -> None:
        if self._journal:
            self._journal.close()


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"
