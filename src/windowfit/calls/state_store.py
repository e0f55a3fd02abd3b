"""Stores summaries, lore state and stage results between calls."""

import json
from collections.abc import Sequence
from threading import Lock
from typing import Any, Protocol

from windowfit.cache import MEGABYTE

_ENTRY_OVERHEAD_BYTES = 300


class StateStore(Protocol):
    """JSON values by tenant and key. Both methods may block. If one raises, the call continues without it."""

    def load(self, tenant: str, keys: Sequence[str]) -> dict[str, Any]:
        """Return the values of the `keys` that exist."""

    def save(self, tenant: str, key: str, value: Any) -> None:
        """Replace the value of `key`. Once this returns, `load` finds it."""


class LocalStateStore:
    """A `StateStore` in this process. Above `max_bytes`, the least recently saved entries are evicted."""

    def __init__(self, max_bytes: int = 64 * MEGABYTE) -> None:
        self._encoded_values: dict[tuple[str, str], str] = {}
        self._available_bytes = max_bytes
        self._lock = Lock()

    def load(self, tenant: str, keys: Sequence[str]) -> dict[str, Any]:
        return {key: json.loads(encoded) for key in keys if (encoded := self._encoded_values.get((tenant, key)))}

    def save(self, tenant: str, key: str, value: Any) -> None:
        encoded = json.dumps(value)
        with self._lock:
            self._remove_entry((tenant, key))
            self._encoded_values[tenant, key] = encoded
            self._available_bytes -= len(encoded) + _ENTRY_OVERHEAD_BYTES
            while self._available_bytes < 0:
                self._remove_entry(next(iter(self._encoded_values)))

    def _remove_entry(self, entry_key: tuple[str, str]) -> None:
        if encoded := self._encoded_values.pop(entry_key, None):
            self._available_bytes += len(encoded) + _ENTRY_OVERHEAD_BYTES
