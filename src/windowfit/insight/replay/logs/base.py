"""The interface of a log reader."""

from abc import ABC, abstractmethod
from typing import ClassVar

from windowfit.formats.json_fields import Json
from windowfit.insight.replay.transcript import LoggedCall


class LogReader(ABC):
    """Collects `calls` from the entries of one log, which it receives in order. It never mutates an entry."""

    source: ClassVar[str]

    def __init__(self) -> None:
        self.calls: list[LoggedCall] = []

    @abstractmethod
    def read_entry(self, entry: Json) -> None:
        """Read `entry`, or ignore it if its type is unknown. A malformed one raises a `MALFORMED_RESPONSE_ERRORS`."""


def validate_model(model: object) -> str | None:
    """Return `model`. Raise `TypeError` unless it is a string or None."""
    if not isinstance(model, str | None):
        raise TypeError("A model name must be a string.")
    return model
