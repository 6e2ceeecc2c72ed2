"""What a part of the check finds, and the text that people paste into a bug report."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from la_jax.errors import LaJaxError
from la_jax.files.paths import without_folders

log = logging.getLogger(__name__)

_LONGEST_ERROR = 400  # characters; XLA's can hold a whole program


class Finding(NamedTuple):
    verdict: Literal["ok", "FAILED", "skipped", "timed"]
    text: str

    @classmethod
    def of(cls, holds: bool, text: str) -> "Finding":
        return cls("ok" if holds else "FAILED", text)


class Part(NamedTuple):
    name: str
    run: Callable[[], Finding]


class Report(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.facts: dict[str, str] = {}
        self.findings: dict[str, Finding] = {}
        self._warnings: list[str] = []

    @property
    def failures(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.verdict == "FAILED"]

    @contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in the block is a finding: a bug is what the report is for."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, LaJaxError) else f"{type(error).__name__}: "
            text = anonymous(kind + " ".join(str(error).split()))
            if len(text) > _LONGEST_ERROR and kind:
                text = f"{text[:_LONGEST_ERROR]} ..."
            self.findings[name] = Finding("FAILED", text)
            log.error("%s", text)
        except KeyboardInterrupt:
            self.findings[name] = Finding("FAILED", "interrupted")
            raise

    @contextmanager
    def keeping_warnings(self) -> Iterator[None]:
        """They say why a kernel is not in use. Those about answers cut short are expected here."""
        ours, parser = logging.getLogger("la_jax"), logging.getLogger("la_jax.result")
        level = parser.level
        ours.addHandler(self)
        parser.setLevel(logging.ERROR)
        try:
            yield
        finally:
            ours.removeHandler(self)
            parser.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and record.getMessage() not in self._warnings:
            self._warnings.append(record.getMessage())

    def __str__(self) -> str:
        facts = [*self.facts.items(), *(("warning", text) for text in self._warnings)]
        width = max(map(len, self.findings), default=0)
        sections = (
            [f"{name:<9}{text}" for name, text in facts],
            [f"{f.verdict:<9}{name:<{width}}  {f.text}" for name, f in self.findings.items()],
            [f"FAILED: {', '.join(self.failures)}." if self.failures else "Nothing failed."],
        )
        return anonymous("\n\n".join("\n".join(lines) for lines in sections if lines))


def anonymous(text: str) -> str:
    """Without access tokens, and without the folders of absolute paths, which name their user."""
    for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        if token := os.environ.get(name, "").strip():
            text = text.replace(token, "***")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "***", text)
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)  # a proxy's password
    text = re.sub(r"(://[^\s?]+\?)\S+", r"\1***", text)  # a signed address
    if len((home := Path(os.path.expanduser("~"))).parts) > 1:  # noqa: PTH111 (it never raises)
        text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)  # it ends in a user's name
    return without_folders(text)
