"""The immutable values that the stages of a call pass to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from windowfit.calls.conversation_state import ConversationState
from windowfit.catalog.request_limits import RequestLimits
from windowfit.counting import TokenCounter
from windowfit.fitting.cuts import Cut
from windowfit.fitting.report import Fitted, Report
from windowfit.formats.base import ParsedRequest
from windowfit.formats.overflow import Overflow
from windowfit.formats.response import ResponseParser
from windowfit.messages import StopReason
from windowfit.options import FitOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraints:
    """What earlier rounds of this call require of the next request, in addition to the budget."""

    max_input_by_model: Mapping[str | None, int] = field(default_factory=dict)
    request_limits: RequestLimits = field(default_factory=RequestLimits)
    """The image count and byte size that the provider's errors imply."""
    output_limit: int | None = None
    """Replaces the output limit of the client's request."""
    rejected_fields: frozenset[str] = frozenset()
    """The optional fields that windowfit added and the server rejected."""
    unpaired_reasoning_ids: frozenset[str] = frozenset()
    """The reasoning items that led to a hidden call which the request lacks, since the conversation's state is lost."""
    can_provider_drop_reasoning: bool = False
    """Whether the provider is asked to drop the reasoning that an edit invalidates. If not, fitting removes it."""

    def with_max_input(self, model: str | None, max_input: int) -> Constraints:
        return replace(self, max_input_by_model={**self.max_input_by_model, model: max(max_input, 1)})


@dataclass(frozen=True, slots=True, kw_only=True)
class FitInput:
    """The client's request before fitting, with the results that were paid for: its summary and its stage notes."""

    request: ParsedRequest
    client_request: ParsedRequest
    """`request` before stages or a retry changed it."""
    options: FitOptions
    conversation: ConversationState
    stage_cuts: tuple[Cut, ...] = ()
    """The texts that were read in stages, and replaced by notes."""
    stage_report_notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedRequest:
    """The result of stage 3. To fit the request again, pass `fit_input` and new `constraints` to that stage."""

    fit_input: FitInput
    constraints: Constraints
    fitted: Fitted
    estimate: Report
    """The report with windowfit's own count, before billed usage or the provider's count replaced it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundResult:
    """The result of stage 5: a snapshot of a round that has been rejected, accepted or read to its end."""

    report: Report
    """The report of the request that was sent."""
    counter: TokenCounter
    request_body: bytes
    status: int
    reply: ResponseParser
    stop_reason: StopReason | None
    is_stream: bool
    is_capped: bool
    """Whether `stream_cap` ended the reply."""
    is_input_truncated: bool
    """Whether the billed usage shows the limit at which the server truncated the prompt."""
    error_body: bytes | None
    """The provider's error if it rejected the request, which it may also do at the start of a stream."""
    overflow: Overflow | None


@dataclass(frozen=True, slots=True)
class Finish:
    """Send no further round. The client gets the reply, or the provider's error."""


@dataclass(frozen=True, slots=True)
class Retry:
    """Discard the round's output, and send the client's request again under `constraints`."""

    constraints: Constraints
    reason: Literal[
        "overflow",
        "request_limit",
        "truncated_input",
        "reasoning_mismatch",
        "reasoning_drop_unsupported",
        "rejected_field",
        "unpaired_reasoning",
        "length",
    ]


@dataclass(frozen=True, slots=True)
class Continue:
    """Keep the round's text, and request the rest of the reply under `constraints`."""

    constraints: Constraints


@dataclass(frozen=True, slots=True)
class Fail:
    """The reply is cut off and cannot be completed. `cause` ends the sentence "The reply was cut off, and ..."."""

    cause: str


type NextStep = Finish | Retry | Continue | Fail
"""The result of stage 6."""
