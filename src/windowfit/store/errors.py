"""The store's exception. It can be imported without the `serve` extra."""

from windowfit.errors import WindowfitError


class StoreError(WindowfitError):
    """The database cannot be reached, read or written."""
