"""The results of a replay. They hold no prompt text."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any


@dataclass(frozen=True, slots=True)
class Retention:
    """How many of the texts that a measure looks for are in the fitted request, whole."""

    kept_count: int = 0
    total_count: int = 0

    def __add__(self, other: Retention) -> Retention:
        return Retention(self.kept_count + other.kept_count, self.total_count + other.total_count)

    @property
    def ratio(self) -> float | None:
        return self.kept_count / self.total_count if self.total_count else None


@dataclass(frozen=True, slots=True, kw_only=True)
class CallResult:
    """One call at one budget. Retention is measured only if the call was cut."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: Decimal | None
    is_cut: bool = False
    error: str | None = None
    """Why the call does not fit. It then counts at its uncut size, so that a refusal never appears as a saving."""
    user_messages: Retention = Retention()
    reused_lines: Retention = Retention()


@dataclass(frozen=True, slots=True, kw_only=True)
class Totals:
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    max_input_tokens: int
    cost: Decimal | None
    """None if the price of any call is unknown."""
    cut_count: int
    refused_count: int
    user_messages: Retention
    reused_lines: Retention


@dataclass(frozen=True)
class Series:
    """Every call at one budget. The call of step N is `calls[N - 1]`."""

    max_input: int | None
    """None for the uncut requests."""
    calls: Sequence[CallResult]

    @cached_property
    def totals(self) -> Totals:
        calls = self.calls
        return Totals(
            input_tokens=sum(call.input_tokens for call in calls),
            cached_tokens=sum(call.cached_tokens for call in calls),
            output_tokens=sum(call.output_tokens for call in calls),
            max_input_tokens=max((call.input_tokens for call in calls), default=0),
            cost=_sum_costs(call.cost for call in calls),
            cut_count=sum(call.is_cut for call in calls),
            refused_count=sum(call.error is not None for call in calls),
            user_messages=sum((call.user_messages for call in calls), Retention()),
            reused_lines=sum((call.reused_lines for call in calls), Retention()),
        )

    def to_dict(self) -> dict[str, Any]:
        return {"max_input": self.max_input, "totals": asdict(self.totals), "calls": list(map(asdict, self.calls))}


@dataclass(frozen=True, slots=True, kw_only=True)
class TranscriptSummary:
    name: str
    source: str
    models: Sequence[str]
    first_step: int
    call_count: int
    unlogged_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """The uncut series, and one series for each budget in descending order. Steps run on across the transcripts."""

    transcripts: Sequence[TranscriptSummary]
    uncut: Series
    budgets: Sequence[Series]
    currency: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return the replay as plain dicts and lists. Money is `Decimal`."""
        return {
            "transcripts": list(map(asdict, self.transcripts)),
            "currency": self.currency,
            "uncut": self.uncut.to_dict(),
            "budgets": [series.to_dict() for series in self.budgets],
        }


def _sum_costs(costs: Iterable[Decimal | None]) -> Decimal | None:
    total = Decimal(0)
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return total
