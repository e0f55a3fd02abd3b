"""The interface to the shared counters of quotas. `store.quota_counters` implements it."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from windowfit.quotas import Quota


class QuotaCounter(NamedTuple):
    """Identifies the usage of one quota by one tenant or tag value in one period."""

    quota: Quota
    scope_value: str
    period_end: datetime

    @property
    def limit_count(self) -> int:
        return self.quota.get_limit_count(self.scope_value)


class CounterState(NamedTuple):
    """Counter values, as `Quota.encode_amount` returns them."""

    used_count: int = 0
    reserved_count: int = 0

    @property
    def total_count(self) -> int:
        return self.used_count + self.reserved_count


type CounterAmounts = Mapping[QuotaCounter, int]


class QuotaStore(Protocol):
    """The first two methods block, and raise `WindowfitError` if the store is unavailable. The others only queue."""

    url: str
    """Stores with the same URL share their counters."""

    def read_states(self, counters: Sequence[QuotaCounter]) -> dict[QuotaCounter, CounterState]:
        """Return the state of each of `counters`."""

    def reserve_amounts(self, reservation_id: str, amounts: CounterAmounts) -> dict[QuotaCounter, CounterState]:
        """Atomically reserve all `amounts` or none. Return the counters whose limits they would exceed."""

    def settle_reservation(self, reservation_id: str, amounts: CounterAmounts) -> None:
        """Replace the reserved amounts with `amounts`."""

    def add_usage(self, amounts: CounterAmounts) -> None:
        """Add `amounts` that have no reservation."""

    def add_refusal(self, counter: QuotaCounter) -> None:
        """Count a call that `counter` refused."""
