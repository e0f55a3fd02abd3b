"""The record of one call. It holds no prompt text and no API key."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from time import time, time_ns
from typing import Literal

from windowfit.fitting.cuts import Cut
from windowfit.messages import StopReason
from windowfit.prices import DEFAULT_CURRENCY

type Outcome = Literal["answered", "refused", "overflow", "error", "cancelled"]
"""`refused`: windowfit raised an error such as `DoesNotFit`. `overflow`: the provider rejected every attempt as too
long. `cancelled`: the client disconnected."""


def generate_call_id() -> str:
    """Return a unique id. It starts with the time, so that new rows are adjacent at the end of an index."""
    return f"{time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


@dataclass(slots=True, kw_only=True)
class Record:
    """One call by the client, including its retries and failures. None means unknown, never zero."""

    id: str = field(default_factory=generate_call_id)
    time: float = field(default_factory=time)
    """When the call began, in seconds since the epoch."""
    tenant: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    api: str = ""
    model: str = ""
    """The model that the request was sent to, which may be a fallback."""
    streamed: bool = False

    # The request, by windowfit's count.
    fitted: bool = True
    """False for a request that was forwarded unchanged, because it could not be parsed."""
    estimated_input: int | None = None
    sections: Mapping[str, int] = field(default_factory=dict)
    cuts: Sequence[Cut] = ()
    window: int | None = None
    input_budget: int | None = None
    output_reserve: int | None = None
    output_limit: int | None = None
    """The limit that the request carried, if any."""
    notes: Sequence[str] = ()

    # The response.
    outcome: Outcome = "answered"
    status: int | None = None
    stop: StopReason | None = None
    served_model: str | None = None
    input_tokens: int | None = None
    """As the provider reported it, with the tokens read from or written to its cache."""
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    """As the provider reported it, with reasoning."""
    reasoning_tokens: int | None = None
    estimated_output: int | None = None
    cost: Decimal | None = None
    currency: str = DEFAULT_CURRENCY
    first_token: float | None = None
    """Seconds until the first content of a stream."""
    latency: float | None = None
    """Seconds until the reply ended."""
    rounds: int = 1
    """The number of upstream requests, including continuations, stages and summaries. Usage and cost are their sums."""
    retries: int = 0
    overflows: int = 0
    """The number of attempts that the provider rejected as too long."""
    silently_cut: bool = False
    """Whether the reported usage shows that the server dropped part of the prompt."""

    # The effect of fitting. These fields are last, so that the earlier columns of an export keep their indexes.
    uncut_cost: Decimal | None = None
    """What the call would have cost without cuts, with the same output and net of caching. The saving is this
    minus `cost`, and can be negative."""
    expected_cost: Decimal | None = None
    """What the fitted call was expected to cost with the same output. In shadow mode it stands in for `cost`."""
    shadow: bool = False
    """Whether the original request was forwarded. `cuts` then lists what would have been cut."""
    expansions: int = 0
    """The number of calls of the tool that fetches omitted text."""
