"""The errors that only a live call raises."""

from typing import Any

from windowfit.calls.http import ResponseHead
from windowfit.errors import WindowfitError


class ReplyCut(WindowfitError):
    """The reply ended at a limit. `text` is the incomplete text that the model had written."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.text)


class CostExceeded(WindowfitError):
    """The next round, or the planned rounds, could cost more than `max_cost`."""


class QuotaExceeded(CostExceeded):
    """The request could use more than a quota has left, so it was not sent.

    `retry_after` is in seconds. If `is_transient`, a retry may succeed before the quota's period ends.
    """

    status = 429
    code = "quota_exceeded"

    def __init__(self, message: str, retry_after: int, is_transient: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.is_transient = is_transient

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.retry_after, self.is_transient)


class QuotaUnavailable(QuotaExceeded):
    """The store is unavailable, so a quota cannot be checked."""

    status = 503
    code = "quota_unavailable"


class IncompleteResponse(ConnectionError):
    """The upstream ended a response in the middle of its JSON body or of its stream. It counts as a lost connection."""

    def __init__(self, message: str = "The provider's response ended before it was complete.") -> None:
        super().__init__(message)


def describe_connection_error(error: Exception) -> str:
    """Return the message for a client. The text of an HTTP client's error may contain the URL, and with it a key."""
    return f"windowfit got no complete response from its upstream ({type(error).__name__})."


class UpstreamError(WindowfitError):
    """An auxiliary request or a further round failed upstream. `response` is the provider's response."""

    def __init__(self, message: str, response: ResponseHead) -> None:
        super().__init__(message)
        self.response = response
        self.status = response.status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.response)
