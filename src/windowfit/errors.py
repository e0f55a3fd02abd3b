"""The exceptions that windowfit raises. Each message states the cause and how to resolve it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_UNITS_BY_SETTING: Mapping[str | None, str] = {"max_images": "images", "max_request_bytes": "bytes"}


class WindowfitError(Exception):
    """The base class of every exception that windowfit raises deliberately."""


class InvalidInput(WindowfitError, ValueError):
    """A request, document or file is malformed, or exceeds a documented limit."""


class InvalidSetting(WindowfitError, ValueError):
    """A setting is unknown, malformed or missing, or conflicts with another."""


class MissingExtra(WindowfitError, ImportError):
    """A feature needs an optional dependency that is not installed."""

    @classmethod
    def for_feature(cls, extra: str, feature: str) -> MissingExtra:
        """Return an exception whose message says that `feature` needs `extra`, and how to install it."""
        return cls(
            f"{feature} needs the `{extra}` extra. In windowfit's source directory, run: pip install '.[{extra}]'"
        )


class DoesNotFit(WindowfitError):
    """The content that must not be cut exceeds the budget.

    `needed` and `available` are token counts. `parts` has the token count of each part that could not be cut. `setting`
    names the budget setting that limits the input, such as `max_cost`, or is None if a section's `max` is the cause.
    If `setting` is `max_images` or `max_request_bytes`, the counts are of images or bytes. `size_summary` is the
    message without `advice`, which may name a tag of the prompt.
    """

    def __init__(
        self, needed: int, available: int, parts: Mapping[str, int], advice: str, setting: str | None = None
    ) -> None:
        self.setting = setting
        self.needed = needed
        self.available = available
        self.parts = dict(parts)
        self.advice = advice
        names_by_size = sorted(parts, key=lambda name: parts[name], reverse=True)
        sizes = ", ".join(f"{name} {parts[name]:,}" for name in names_by_size if parts[name])
        unit = _UNITS_BY_SETTING.get(setting, "input tokens")
        self.size_summary = f"The request needs {needed:,} {unit} and {available:,} are available ({sizes})."
        super().__init__(f"{self.size_summary} {advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.needed, self.available, self.parts, self.advice, self.setting)


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Raise `MissingExtra` if an import in the block cannot find a third-party module. Other errors propagate."""
    try:
        yield
    except ModuleNotFoundError as error:
        package, _, _ = (error.name or "windowfit").partition(".")
        if package == "windowfit":
            raise
        raise MissingExtra.for_feature(extra, feature) from error


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them all if none is close."""
    import difflib

    candidates = list(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), candidates, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Use one of: {', '.join(candidates)}."
