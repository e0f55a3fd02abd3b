"""Holds the rounds of one call to `max_cost` and to quotas. Each round reserves its worst case, and then settles it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from threading import Lock
from typing import NamedTuple

from windowfit.calls.errors import CostExceeded, QuotaExceeded
from windowfit.calls.quota_limiter import QuotaAmount, QuotaLimiter, QuotaReservation
from windowfit.calls.quota_store import QuotaStore
from windowfit.errors import InvalidSetting
from windowfit.fitting.report import Report
from windowfit.flow import Flow
from windowfit.formats.response import Usage
from windowfit.quotas import Quota


class Charge(NamedTuple):
    """What one round used. `cost` is None if the model's prices are unknown."""

    usage: Usage
    cost: Decimal | None


@dataclass(slots=True, eq=False)
class Reservation:
    worst_cost: Decimal
    on_abort: Callable[[], None]
    """Settles the reservation if the call closes before the round ends."""
    quota_reservation: QuotaReservation | None = None


class CostLedger:
    """All spending of a call passes through here. Stages run rounds in several threads, hence the lock."""

    def __init__(self, quota_store: QuotaStore | None = None) -> None:
        self.quota_limiter: QuotaLimiter | None = None
        """None unless the call is under a quota."""
        self._quota_store = quota_store
        self.round_count = 0
        self.usage = Usage()
        """The sum over all rounds: as reported, or estimated where the provider reported none."""
        self._max_cost: Decimal | None = None
        self._spent_cost = Decimal(0)
        self._reserved_cost = Decimal(0)
        self._reservations: set[Reservation] = set()
        self._has_charges = False
        self._has_unknown_cost = False
        self._lock = Lock()

    def set_max_cost(self, max_cost: Decimal | float | str | None) -> None:
        self._max_cost = None if max_cost is None else Decimal(max_cost)

    def set_quotas(self, quotas: Sequence[Quota], tenant: str, tags: Mapping[str, str]) -> None:
        """Apply `quotas` to all later rounds. Raise `InvalidSetting` if there is no store to count them in."""
        if not quotas:
            return
        if self._quota_store is None:
            raise InvalidSetting("Quotas are counted in a store. Set `store`, --store or WINDOWFIT_STORE.")
        self.quota_limiter = QuotaLimiter(self._quota_store, quotas, tenant, tags)

    @property
    def remaining_cost(self) -> Decimal | None:
        """The part of `max_cost` that is neither spent nor reserved, or None if there is no limit."""
        return None if self._max_cost is None else self._max_cost - self._spent_cost - self._reserved_cost

    @property
    def total_cost(self) -> Decimal | None:
        """The cost so far, or None if no round was charged or a price is unknown."""
        return self._spent_cost if self._has_charges and not self._has_unknown_cost else None

    def check_cost(self, cost: Decimal | None, description: str) -> None:
        """Raise `CostExceeded` if `cost` exceeds the remaining cost. `description` starts the error message."""
        remaining_cost = self.remaining_cost
        if remaining_cost is not None and cost is not None and cost > remaining_cost:
            raise CostExceeded(
                f"{description} could cost {cost:.6f}, and max_cost leaves {max(remaining_cost, 0):.6f}. "
                "Raise max_cost."
            )

    def reserve_cost(self, worst_cost: Decimal, on_abort: Callable[[], None]) -> Reservation:
        """Start a round. Raise `CostExceeded` if `worst_cost` exceeds the remaining cost."""
        reservation = Reservation(worst_cost, on_abort)
        with self._lock:
            self.check_cost(worst_cost, "The next request")
            self._reserved_cost += worst_cost
            self._reservations.add(reservation)
            self.round_count += 1
        return reservation

    def reserve_quotas(self, reservation: Reservation, worst_case: QuotaAmount | None, report: Report) -> Flow[None]:
        """Extend `reservation` to the quotas. If they refuse `worst_case`, or it is unbounded, cancel it and raise."""
        if self.quota_limiter is None:
            return
        try:
            reservation.quota_reservation = self.quota_limiter.create_reservation(report.model, report.prices)
            if worst_case is None:
                raise QuotaExceeded("The reply has no known maximum length. Set an output limit.", retry_after=1)
            yield from self.quota_limiter.reserve_amount(reservation.quota_reservation, worst_case)
        except Exception:
            self.settle_cost(reservation, None)
            with self._lock:
                self.round_count -= 1
            raise

    def settle_cost(
        self, reservation: Reservation, charge: Charge | None, unconfirmed_amount: QuotaAmount | None = None
    ) -> None:
        """Replace `reservation` with `charge`, which is None if the provider did not accept the request.

        `unconfirmed_amount` is what the provider may bill for a request without a complete response. Quotas count it
        instead of `charge`.
        """
        if reservation.quota_reservation:
            amount = charge and QuotaAmount(charge.usage.input_tokens + charge.usage.output_tokens, charge.cost)
            reservation.quota_reservation.settle_amount(unconfirmed_amount or amount)
        with self._lock:
            self._reservations.discard(reservation)
            self._reserved_cost -= reservation.worst_cost
            if charge:
                self.usage += charge.usage
                self._has_charges = True
                self._add_cost(charge.cost)

    def add_external_cost(self, cost: Decimal | None) -> None:
        """Add the cost of the caller's own summariser, whose requests are not rounds of this call."""
        with self._lock:
            self._add_cost(cost)

    def abort_open_rounds(self) -> None:
        """Settle every open reservation with the usage that its round has had so far."""
        for reservation in list(self._reservations):
            reservation.on_abort()

    def _add_cost(self, cost: Decimal | None) -> None:
        if cost is None:
            self._has_unknown_cost = True
        else:
            self._spent_cost += cost or 0  # Adding a `Decimal` zero would change the exponent of the total.
