"""The process-wide cache of everything that is derived from requests. It has one limit in bytes.

Each kind of derived value has a partition: a `dict` subclass, so that a hit costs one dictionary lookup. All partitions
are charged to one account and are evicted together, by generation. When the current generation reaches half of the
limit, it becomes the previous one and the older generation is released. A hit in the previous generation moves the
entry back to the current one, so entries that are in use survive.

No operation takes a lock, so threads and forked processes can share the cache. A race can lose an entry or miscount
its size until the next eviction; it cannot change a result.
"""

from collections.abc import Callable, Hashable
from sys import getsizeof
from typing import Any, Protocol
from weakref import WeakValueDictionary

from windowfit.errors import InvalidSetting

__all__ = ["clear", "get_max_bytes", "get_used_bytes", "set_max_bytes"]

MEGABYTE = 1 << 20
DEFAULT_MAX_BYTES = 256 * MEGABYTE
_ENTRY_OVERHEAD_BYTES = 100
_MISSING: Any = object()


def get_deep_size(value: object) -> int:
    """Return the size in bytes of `value` and of the tuples nested in it."""
    if isinstance(value, tuple):
        return getsizeof(value) + sum(map(get_deep_size, value))
    return getsizeof(value)


def get_entry_size(key: object, value: object) -> int:
    """Return the size in bytes of an entry that consists of strings, numbers and tuples."""
    return get_deep_size(key) + get_deep_size(value)


class SharedObject(Protocol):
    """A large object that entries of several partitions keep alive. It is charged once for each generation."""

    @property
    def size_bytes(self) -> int: ...


class _Account:
    """The limit and the usage that all partitions share."""

    def __init__(self) -> None:
        self.max_bytes = DEFAULT_MAX_BYTES
        self.current_bytes = 0
        self.previous_bytes = 0
        self.shared_ids: set[int] = set()
        self.partitions: WeakValueDictionary[int, BoundedCache[Any, Any]] = WeakValueDictionary()

    def reserve_bytes(self, size: int) -> bool:
        """Charge `size` bytes to the current generation. Return False if one generation cannot hold that much."""
        generation_bytes = self.max_bytes // 2
        if size > generation_bytes:
            return False
        if self.current_bytes + size > generation_bytes:
            self.start_generation()
        self.current_bytes += size
        return True

    def reserve_shared_bytes(self, size: int, shared: SharedObject) -> bool:
        """Like `reserve_bytes`, and also charge `shared` unless the generation that takes the entry has paid for it."""
        if id(shared) not in self.shared_ids or self.current_bytes + size > self.max_bytes // 2:
            size += shared.size_bytes
        if not self.reserve_bytes(size):
            return False
        self.shared_ids.add(id(shared))
        return True

    def start_generation(self) -> None:
        self.previous_bytes, self.current_bytes = self.current_bytes, 0
        self.shared_ids.clear()
        for partition in list(self.partitions.values()):
            partition.start_generation()


_account = _Account()
_clear_listeners: list[Callable[[], None]] = []


class BoundedCache[K: Hashable, V](dict[K, V]):
    """A partition of the cache. Read it with `get_cached` and write it with `put`.

    `get_size(key, value)` returns all the bytes that an entry keeps alive, including objects that its key refers to,
    except the object that `get_shared(key, value)` returns.
    """

    def __init__(
        self,
        get_size: Callable[[K, V], int] = get_entry_size,
        get_shared: Callable[[K, V], SharedObject] | None = None,
    ) -> None:
        self._get_shared = get_shared
        self._get_size = get_size
        self._previous: dict[K, V] = {}
        _account.partitions[id(self)] = self

    def get_cached(self, key: K, default: Any = None) -> V | None:
        """Return the value of `key` from either generation, or `default`."""
        value = self.get(key, _MISSING)
        if value is not _MISSING:
            return value
        value = self._previous.pop(key, _MISSING)
        return default if value is _MISSING else self.put(key, value)

    def put(self, key: K, value: V) -> V:
        """Store the entry unless it is too large for the limit, and return `value`."""
        size = _ENTRY_OVERHEAD_BYTES + self._get_size(key, value)
        if self._get_shared is None:
            is_reserved = _account.reserve_bytes(size)
        else:
            is_reserved = _account.reserve_shared_bytes(size, self._get_shared(key, value))
        if is_reserved:
            self[key] = value
        return value

    def start_generation(self) -> None:
        self._previous = self.copy()
        self.clear()


class MemoizingCache[K: Hashable, V](BoundedCache[K, V]):
    """A partition in which `cache[key]` is `compute(key)`. A key must not be an object that the caller can mutate."""

    def __init__(
        self,
        compute: Callable[[K], V],
        get_size: Callable[[K, V], int] = get_entry_size,
        get_shared: Callable[[K, V], SharedObject] | None = None,
    ) -> None:
        super().__init__(get_size, get_shared)
        self._compute = compute

    def __missing__(self, key: K) -> V:
        value = self._previous.pop(key, _MISSING)
        return self.put(key, self._compute(key) if value is _MISSING else value)


def get_max_bytes() -> int:
    """Return the limit of the cache in bytes."""
    return _account.max_bytes


def set_max_bytes(max_bytes: int) -> None:
    """Set the limit of the cache in bytes. 0 turns caching off. A lower limit empties the cache."""
    if type(max_bytes) is not int or max_bytes < 0:
        raise InvalidSetting(f"max_bytes must be an integer of 0 or more; got {max_bytes!r}.")
    is_lower = max_bytes < _account.max_bytes
    _account.max_bytes = max_bytes
    if is_lower:
        clear()


def get_used_bytes() -> int:
    """Return an estimate of the bytes that the cache keeps alive. An object that two entries share counts twice."""
    return _account.current_bytes + _account.previous_bytes


def add_clear_listener(listener: Callable[[], None]) -> None:
    """Call `listener` in each `clear`. It is for prompt text that a library caches by itself."""
    _clear_listeners.append(listener)


def clear() -> None:
    """Release every entry, and with it all prompt text and attachments that the cache holds."""
    _account.start_generation()
    _account.start_generation()
    for listener in _clear_listeners:
        listener()
