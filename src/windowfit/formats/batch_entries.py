"""The entries of a file of requests. A request may be in a provider's batch API envelope."""

from typing import Any, NamedTuple

_REQUEST_KEYS = {"messages", "input", "contents", "previous_response_id"}
_ENVELOPE_KEYS = ("body", "params", "request")  # OpenAI's, Anthropic's and Gemini's


class RequestEntry(NamedTuple):
    """One value of a request file, and its location for messages."""

    value: Any
    location: str

    @property
    def _envelope_key(self) -> str | None:
        """The key of the request in `value`, or None if `value` is not a batch envelope."""
        if not isinstance(self.value, dict) or self.value.keys() & _REQUEST_KEYS:
            return None
        return next((key for key in _ENVELOPE_KEYS if isinstance(self.value.get(key), dict)), None)

    @property
    def request(self) -> Any:
        return self.value[self._envelope_key] if self._envelope_key else self.value

    @property
    def is_request(self) -> bool:
        return isinstance(self.request, dict) and bool(self.request.keys() & _REQUEST_KEYS)

    def wrap_request(self, request: Any) -> Any:
        """Return `request` in a copy of this entry's envelope, or as is if there is none."""
        return self.value | {self._envelope_key: request} if self._envelope_key else request
