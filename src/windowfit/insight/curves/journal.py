"""Logs the result of each call, so that an interrupted run resumes without repeating calls. It stores no text."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FORMAT_VERSION = 1


class TrialResult(NamedTuple):
    """The measurements of one reply. A journal line stores the fields in this order."""

    grade: float | None
    has_citation: bool | None
    latency_seconds: float
    input_tokens: int
    output_tokens: int
    is_truncated: bool


class Journal(dict[str, TrialResult]):
    """Results by `Trial.key`. With a `path`, it loads that file and appends each new result to it."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = Path(path) if path else None
        self._lock = threading.Lock()
        if not self._path:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:  # Append mode detects an unwritable path before any call is paid for.
            file.seek(0)
            for line in file:
                with suppress(ValueError, TypeError):  # A crash can truncate a line. That call is repeated.
                    version, key, *values = json.loads(line)
                    if version == _FORMAT_VERSION:
                        self[key] = TrialResult(*values)

    def append_result(self, key: str, result: TrialResult) -> None:
        with self._lock:
            self[key] = result
            if self._path:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([_FORMAT_VERSION, key, *result]))
