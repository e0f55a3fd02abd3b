"""The response interface: `ResponseParser` reads a provider's response, and `ResponseEncoder` extends one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from windowfit.formats.json_fields import Json
from windowfit.messages import StopReason

MALFORMED_RESPONSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""What parsing raises if a server deviates from the format. These do not fail a call: the client decides that."""
_MAX_TOKEN_COUNT = 10**9
# Output within 1/50 of the limit counts as having reached it.
_LIMIT_TOLERANCE_DIVISOR = 50
_ID_RANDOM_BYTES = 12


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    long_cache_write_tokens: int = 0
    """The part of `cache_write_tokens` that has a TTL of an hour or more."""
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0

    @property
    def has_cache_tokens(self) -> bool:
        return bool(self.cached_tokens or self.cache_write_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


class ExtraUsage(NamedTuple):
    """The usage of an inference that the server ran besides the reply, such as a compaction."""

    model: str | None
    """None stands for the model of the request."""
    usage: Usage


class Delta(NamedTuple):
    """The output that one stream event adds to a response."""

    phase: Literal["opening", "content", "closing", "idle"]
    """The provider can still reject the request after an `opening` event. `closing` ends a block or the response."""
    text: str = ""
    """Answer text."""
    other_output: str = ""
    """All other billed output: reasoning, tool call arguments and further choices."""


OPENING_DELTA = Delta("opening")
CONTENT_DELTA = Delta("content")
CLOSING_DELTA = Delta("closing")
IDLE_DELTA = Delta("idle")


class ResponseEnd(NamedTuple):
    """The end of an encoded response. `raw_stop_reason` and `tool_calls` are in the wire format."""

    raw_stop_reason: str
    usage: Usage
    tool_calls: Sequence[Json] = ()
    response_id: str | None = None
    """The `ResponseParser.response_id` of the last round."""


class ResponseParser(ABC):
    """Accumulates one response, from its complete body or from stream events."""

    stop_reasons: ClassVar[Mapping[str, StopReason]]
    """A mapping from the format's stop reasons to the neutral ones."""

    def __init__(self, output_limit: int | None = None) -> None:
        self.output_limit = output_limit
        self.text_chunks: list[str] = []
        self.other_chunks: list[str] = []
        """The `other_output` of each delta that had any."""
        self.has_tool_call = False
        """Whether a call of one of the client's tools has started."""
        self.raw_stop_reason: str | None = None
        self.usage: Usage | None = None
        self.extra_usages: list[ExtraUsage] = []
        """What the provider bills in addition to `usage`."""
        self.service_tiers: tuple[str, ...] | None = None
        """The names in `Prices.service_tiers` that the response reports, or None if it has no such field."""
        self.has_cache_ttl_details = False
        """Whether the response divides its cache writes by TTL."""
        self.is_input_edited = False
        """Whether the server reports that it compacted, cleared or extended the input that `usage` counts."""
        self.response_id: str | None = None
        """The id by which a later request can refer to this response, in a format that has such references."""
        self.model: str | None = None
        self.error: Json | None = None
        """The body or event that reported a failure."""

    @property
    def text(self) -> str:
        return "".join(self.text_chunks)

    @property
    def stop_reason(self) -> StopReason | None:
        """The neutral stop reason, or None until the provider has sent one."""
        if not isinstance(self.raw_stop_reason, str):
            return None
        stop_reason = self.stop_reasons.get(self.raw_stop_reason, "other")
        if stop_reason != "stop":
            return stop_reason
        if self.has_tool_call:
            return "tool_call"
        # Some servers report a normal stop when reasoning has consumed the whole output limit.
        return "length" if self._has_reached_output_limit() and not self.text.strip() else "stop"

    def _has_reached_output_limit(self) -> bool:
        if not self.usage or not self.output_limit:
            return False
        return abs(self.usage.output_tokens - self.output_limit) <= self.output_limit // _LIMIT_TOLERANCE_DIVISOR

    def _record_service_tier(self, name: object) -> None:
        if isinstance(name, str) and name:
            self.service_tiers = (name.lower(),)

    def _is_stopped_by_length(self) -> bool:
        return self.stop_reasons.get(self.raw_stop_reason or "") == "length"

    def parse_body(self, body: Json) -> Delta:
        """Record a non-streaming response and return its output. A malformed `body` gives an empty delta."""
        try:
            return self._record_delta(self._parse_body(body))
        except MALFORMED_RESPONSE_ERRORS:
            return CONTENT_DELTA

    def parse_event(self, event: Json) -> Delta:
        """Record a stream event and return its output. A malformed `event` gives an empty delta."""
        try:
            return self._record_delta(self._parse_event(event))
        except MALFORMED_RESPONSE_ERRORS:
            return CONTENT_DELTA

    def replace_last_delta(self, last_delta: Delta, replacement: Delta) -> None:
        """Replace the recorded output of `last_delta`, for example with the part of it that is within a cap."""
        if last_delta.text:
            self.text_chunks.pop()
        if last_delta.other_output:
            self.other_chunks.pop()
        self._record_delta(replacement)

    def _record_delta(self, delta: Delta) -> Delta:
        if type(delta.text) is not str or type(delta.other_output) is not str:
            raise TypeError("The output in a response must be a string.")
        if delta.text:
            self.text_chunks.append(delta.text)
        if delta.other_output:
            self.other_chunks.append(delta.other_output)
        return delta

    @abstractmethod
    def _parse_body(self, body: Json) -> Delta: ...

    @abstractmethod
    def _parse_event(self, event: Json) -> Delta: ...

    @abstractmethod
    def get_tool_calls(self) -> list[Json]:
        """Return the calls of the client's tools, as they appear in a non-streaming response."""


class ResponseEncoder(ABC):
    """Builds events that continue those already sent to the client, so that its SDK sees a single response."""

    normal_stop_reason: ClassVar[str]
    length_stop_reason: ClassVar[str]

    def __init__(self, request_fields: Json, model: str | None) -> None:
        self._request_fields = request_fields
        self._model = model or ""

    def observe_event(self, event: Json) -> None:
        """Update the state for a provider's `event` that was forwarded to the client. Ignore a malformed one."""
        try:  # noqa: SIM105, because `suppress` is slower and this runs for every event
            self._track_event(event)
        except MALFORMED_RESPONSE_ERRORS:
            pass

    @abstractmethod
    def _track_event(self, event: Json) -> None: ...

    @abstractmethod
    def encode_text(self, text: str) -> list[Json]:
        """Return the events that append `text` to the answer."""

    @abstractmethod
    def encode_end(self, end: ResponseEnd) -> list[Json]:
        """Return the events that close any open block, add the tool calls and end the response."""

    @abstractmethod
    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        """Return a non-streaming response: `initial_body`, or an empty one, with `text` appended and a new `end`."""

    def replace_usage(self, event: Json, usage: Usage) -> Json:
        """Return a provider's `event` or body with `usage` in place of its own, if it has any."""
        if isinstance(event.get("response"), dict):
            return event | {"response": self.replace_usage(event["response"], usage)}
        body = self.encode_body(None, "", ResponseEnd(self.normal_stop_reason, usage))
        return event | {key: event[key] | body[key] for key in ("usage", "usageMetadata") if event.get(key)}


def get_token_count(parent: Any, *path: str) -> int:
    """Return the token count at `path` in `parent`, or 0 if it is missing or not a plausible count."""
    value = parent
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value <= _MAX_TOKEN_COUNT else 0


def generate_id(prefix: str) -> str:
    return prefix + os.urandom(_ID_RANDOM_BYTES).hex()
