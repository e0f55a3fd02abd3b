"""Calls of a function that windowfit answers itself, and that the client must not see.

`ResponseFilter` removes them from the responses of a reply, and joins what remains. `StepWriter` adds them, with their
results, to a later request.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple, Self

from windowfit.formats.edits import PARAGRAPH_SEPARATOR
from windowfit.formats.json_fields import Json

UNSIGNED_CALL_SIGNATURE = "skip_thought_signature_validator"
"""What Gemini accepts as the thought signature of a call that it did not generate in this form."""
_DIGEST_BYTES = 8


class HiddenCall(NamedTuple):
    """`arguments` is JSON text. `item_id` is the id of the stored item, in a format that has one besides `id`."""

    id: str | None
    name: str
    arguments: str
    item_id: str | None = None


@dataclass(frozen=True, slots=True)
class ModelOutput:
    """What the model wrote in a round that has hidden calls."""

    calls: Sequence[HiddenCall]
    messages: Sequence[Json] = ()
    """The whole output as request messages. If empty, `StepWriter` rebuilds it from the other fields."""
    block_digests: Collection[str] = ()
    """The digests of the blocks that the client received, and that belong in front of the calls."""
    reasoning_key: str = ""
    """The field that held the reasoning or its signature, if the provider requires that field beside a call."""


def compute_digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=_DIGEST_BYTES).hexdigest()


class ResponseFilter(ABC):
    """Filters the response of one round. `previous` is the filter of the reply's previous round, if there was one."""

    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        self.has_hidden_call = False
        self.has_client_call = False
        self._hidden_name = hidden_name
        self._request_fields = request_fields
        self._is_first_round = previous is None
        self._last_text: str = previous._last_text if previous else ""
        self._needs_separator = bool(self._last_text[-1:].strip())

    @abstractmethod
    def filter_event(self, event: Json) -> list[Json]:
        """Return the events that the client gets for `event`. With a hidden call, no end event has any content."""

    @abstractmethod
    def is_end_event(self, event: Json) -> bool:
        """Return whether `event` belongs to the end of the response, which the client gets for the last round only."""

    @abstractmethod
    def filter_body(self, body: Json) -> Json:
        """Return `body` without the hidden calls, and with the content of the earlier rounds in front of its own."""

    @abstractmethod
    def build_output(self) -> ModelOutput:
        """Return what the model wrote in this round. Call this at the end of the response."""

    def _record_call(self, name: object) -> bool:
        """Record a call of the function `name`, and return whether it is hidden."""
        is_hidden = name == self._hidden_name
        self.has_hidden_call = self.has_hidden_call or is_hidden
        self.has_client_call = self.has_client_call or not is_hidden
        return is_hidden

    def _separate_text(self, text: str) -> str:
        """Return `text`, with a paragraph break in front if it directly follows the text of an earlier round."""
        if not text:
            return text
        self._last_text = text
        needs_separator, self._needs_separator = self._needs_separator, False
        return PARAGRAPH_SEPARATOR + text if needs_separator else text


class StepWriter(ABC):
    """Writes hidden calls and their results into a request. Instances have no state."""

    def insert_step(self, messages: list[Json], position: int, output: ModelOutput, results: Sequence[str]) -> int:
        """Insert `output` and the `results` of its calls into `messages` at `position`. Return the index after them."""
        call_messages = output.messages or self._rebuild_messages(output, messages, position)
        step = [*call_messages, *self.build_result_messages(list(zip(output.calls, results, strict=True)))]
        messages[position:position] = step
        return position + len(step)

    @abstractmethod
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        """Return a copy of the body `fields` in which the model cannot call the function `name`."""

    @abstractmethod
    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        """Return the messages of `output`, and remove its `block_digests` from the client's reply at `position`."""

    @abstractmethod
    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]: ...
