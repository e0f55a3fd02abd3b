"""Persists the completed stages of a call, so that the same command can resume without paying for them again."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any

from windowfit.calls.state_store import StateStore
from windowfit.cli.files import OWNER_ONLY_MODE
from windowfit.cli.terminal import print_warning

_FILENAME_HASH_LENGTH = 12


class CheckpointFile(StateStore):
    """An append-only JSON Lines file that only its owner can read. `load` returns what earlier runs saved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = Lock()
        self._values: dict[str, Any] = {}
        if path.exists():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A killed process can leave a partial line.
                    self._values |= json.loads(line)

    def load(self, tenant: str, keys: Sequence[str]) -> dict[str, Any]:
        return {key: self._values[key] for key in keys if key in self._values}

    def save(self, tenant: str, key: str, value: Any) -> None:
        with self._lock, open(self._path, "a", opener=_open_owner_only) as file:
            file.write("\n" + json.dumps({key: value}))  # The leading newline terminates any partial line.


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY_MODE)


@contextmanager
def open_checkpoint(call_key: str) -> Iterator[CheckpointFile]:
    """Yield the checkpoint for `call_key` in the working directory. Delete its file unless the block raises."""
    path = Path(f"windowfit-unfinished-{sha256(call_key.encode()).hexdigest()[:_FILENAME_HASH_LENGTH]}.jsonl")
    checkpoint = CheckpointFile(path)
    try:
        yield checkpoint
    except BaseException:
        if path.exists():
            print_warning(f"The completed stages are saved in {path}. Run the same command to resume.")
        raise
    path.unlink(missing_ok=True)
