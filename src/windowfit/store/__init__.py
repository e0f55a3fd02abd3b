"""Call records and conversation state, in SQLite or PostgreSQL."""

from typing import TYPE_CHECKING

from windowfit.lazy import create_lazy_getattr
from windowfit.store.errors import StoreError

if TYPE_CHECKING:
    from windowfit.store.store import Store

__all__ = ["Store", "StoreError"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__, {"store.store": ("Store",)}, ("serve", "The store"))
