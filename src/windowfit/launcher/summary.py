"""The totals of the calls that a program made."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

from windowfit.calls.record import Record
from windowfit.fitting.cuts import NON_INPUT_SECTIONS


@dataclass(slots=True)
class CostTotals:
    """Amounts in one currency. `saved_cost` is an estimate, net of caching, and negative if fitting cost more."""

    cost: Decimal = Decimal(0)
    saved_cost: Decimal = Decimal(0)


@dataclass(slots=True)
class SessionSummary:
    call_count: int = 0
    cut_count: int = 0
    unfitted_count: int = 0
    unpriced_count: int = 0
    expanded_count: int = 0
    input_tokens: int = 0
    """As billed, or as counted if the provider reported no usage."""
    cached_tokens: int = 0
    cut_tokens: int = 0
    is_shadow: bool = False
    """Whether the original requests were forwarded, so that the cuts and the saving are hypothetical."""
    failure_counts: Counter[str] = field(default_factory=Counter)
    """The number of calls with each outcome other than `answered`."""
    costs_by_currency: defaultdict[str, CostTotals] = field(default_factory=lambda: defaultdict(CostTotals))

    def add_record(self, record: Record) -> None:
        self.call_count += 1
        self.is_shadow = self.is_shadow or record.shadow
        if record.outcome != "answered":
            self.failure_counts[record.outcome] += 1
            if record.input_tokens is None:
                return
        if not record.fitted:
            self.unfitted_count += 1
        if cuts := [cut for cut in record.cuts if cut.section not in NON_INPUT_SECTIONS]:
            self.cut_count += 1
            self.cut_tokens += sum(max(cut.before - cut.after, 0) for cut in cuts)
        if record.expansions:
            self.expanded_count += 1
        self.input_tokens += record.input_tokens or record.estimated_input or 0
        self.cached_tokens += record.cached_tokens or 0

        if record.cost is None:
            self.unpriced_count += 1
            return
        totals = self.costs_by_currency[record.currency]
        totals.cost += record.cost
        fitted_cost = record.expected_cost if record.shadow else record.cost
        if record.uncut_cost is not None and fitted_cost is not None:
            totals.saved_cost += record.uncut_cost - fitted_cost
