"""The limits that providers set on the image count and the byte size of one request.

Sources: the vision guides of Anthropic, OpenAI and Google. Gateways and cloud platforms can have lower limits, which a
live call learns from their errors.
"""

from typing import NamedTuple

from windowfit import catalog

_MEGABYTE = 1_000_000
_CLAUDE_SMALL_WINDOW = 200_000
_OPENAI_PREFIXES = ("gpt-", "chatgpt-", "o1", "o3", "o4")


class RequestLimits(NamedTuple):
    """The fields have the names of the `Budget` settings. None means no limit."""

    max_images: int | None = None
    max_request_bytes: int | None = None

    def intersect(self, other: RequestLimits) -> RequestLimits:
        """Return the lower value of each limit."""
        return RequestLimits(*(min(filter(None, pair), default=None) for pair in zip(self, other, strict=True)))


class LargeImageLimit(NamedTuple):
    """A request in which any image has a side above `max_side_pixels` may have only `max_images` images."""

    max_side_pixels: int
    max_images: int


def get_request_limits(model: str | None) -> RequestLimits:
    """Return the documented limits of the vendor of `model`. A model that is not in the catalogue has none."""
    entry = catalog.lookup(model) if model else None
    if model is None or entry is None:
        return RequestLimits()
    _, _, name = model.lower().rpartition("/")
    if "claude" in name:
        has_small_window = (entry.window or 0) <= _CLAUDE_SMALL_WINDOW
        return RequestLimits(100 if has_small_window else 600, 32 * _MEGABYTE)
    if name.startswith("gemini"):
        return RequestLimits(3600, 100 * _MEGABYTE)
    if name.startswith(_OPENAI_PREFIXES):
        return RequestLimits(1500, 512 * _MEGABYTE)
    return RequestLimits()


def get_large_image_limit(model: str | None) -> LargeImageLimit | None:
    """Return the lower image count that applies to `model` when an image is large, if it has one."""
    return LargeImageLimit(max_side_pixels=2000, max_images=20) if "claude" in (model or "").lower() else None
