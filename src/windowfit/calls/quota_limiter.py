"""Enforces the quotas of one call. Each round reserves its worst case in the store, and then settles it."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from threading import RLock
from typing import NamedTuple

from windowfit.calls.errors import QuotaExceeded, QuotaUnavailable
from windowfit.calls.quota_store import CounterAmounts, CounterState, QuotaCounter, QuotaStore
from windowfit.calls.record import generate_call_id
from windowfit.errors import InvalidSetting, WindowfitError
from windowfit.flow import Blocking, Flow
from windowfit.prices import Prices
from windowfit.quotas import TOKEN_UNIT, Quota

_TRANSIENT_RETRY_SECONDS = 2
_MAX_RESERVED_COUNT = 2 * 10**18  # above every limit, and low enough that a total stays within a 64-bit integer


class QuotaAmount(NamedTuple):
    """What a round uses, or can use at most. `cost` is None if the model's prices are unknown."""

    token_count: int
    cost: Decimal | None


SUMMARY_RESERVATION: ContextVar[QuotaReservation | None] = ContextVar("windowfit.summary_reservation", default=None)
"""Set while the caller's own summariser runs, which may call a wrapped client under the same quotas."""


class QuotaReservation:
    """The reservation of one round. A cancelled call settles it while `acquire_amounts` still runs in a thread.

    `parent` is the reservation of the summary that this round writes. In a counter that both have, only `parent`
    reserves, and only this round is charged, since it has the provider's usage and the prices of its model.
    """

    def __init__(self, store: QuotaStore, counters: Sequence[QuotaCounter], parent: QuotaReservation | None) -> None:
        self._id = generate_call_id()
        self._store = store
        self.counters = counters
        self._parent = parent if parent and parent._store.url == store.url else None
        if self._parent:
            self._parent._delegated_keys.update(map(_get_counter_key, counters))
        self._reserved_counters: Collection[QuotaCounter] = ()
        self._delegated_keys: set[tuple[str, str]] = set()
        """The quota key and scope value of each counter that a nested round is charged to."""
        self._is_settled = False
        self._lock = RLock()

    def acquire_amounts(self, amounts: CounterAmounts) -> dict[QuotaCounter, CounterState]:
        """Reserve `amounts`, or else return the counters that refuse them. This blocks."""
        if self._parent and not self._parent._is_settled:
            amounts = {counter: count for counter, count in amounts.items() if counter not in self._parent.counters}
        exceeded = self._store.reserve_amounts(self._id, amounts) if amounts else {}
        with self._lock:
            self._reserved_counters = () if exceeded else amounts.keys()
            if self._reserved_counters and self._is_settled:
                self._store.settle_reservation(self._id, {})
        return exceeded

    def settle_amount(self, amount: QuotaAmount | None) -> None:
        """Replace the reservation with `amount`, which is None if nothing was billed. This does not block."""
        counters = [counter for counter in self.counters if _get_counter_key(counter) not in self._delegated_keys]
        amounts = _encode_amounts(counters, amount) if amount else {}
        with self._lock:
            if self._is_settled:
                return
            self._is_settled = True
            if self._reserved_counters:
                self._store.settle_reservation(self._id, amounts)
            # `parent` has the reservation, or the store was unavailable and `on_store_error` allowed the round.
            unreserved = {counter: amounts[counter] for counter in amounts.keys() - self._reserved_counters}
            if unreserved:
                self._store.add_usage(unreserved)


class QuotaLimiter:
    """Applies `quotas` to the rounds of a call by `tenant` with `tags`."""

    def __init__(self, store: QuotaStore, quotas: Sequence[Quota], tenant: str, tags: Mapping[str, str]) -> None:
        self._store = store
        self._scope_values = {quota: quota.get_scope_value(tenant, tags) for quota in quotas}
        self._refusing_counter: QuotaCounter | None = None
        self._parent_reservation = SUMMARY_RESERVATION.get()

    def find_step_down_quotas(self) -> Flow[list[Quota]]:
        """Return the quotas whose usage has reached their `step_down.at`."""
        counters = [counter for counter in self._get_counters() if counter.quota.step_down]
        if not counters:
            return []
        try:
            states: dict[QuotaCounter, CounterState] = yield Blocking(partial(self._store.read_states, counters))
        except WindowfitError:  # The reservation applies `on_store_error`.
            return []
        return [
            counter.quota
            for counter, state in states.items()
            if counter.quota.should_step_down(counter.scope_value, state.used_count)
        ]

    def can_reserve_amount(self, model: str | None, prices: Prices | None, amount: QuotaAmount) -> Flow[bool]:
        """Return whether every quota has `amount` left. Nothing is reserved."""
        amounts = _encode_amounts(self._select_counters(model, prices), amount)
        try:
            states: dict[QuotaCounter, CounterState] = yield Blocking(partial(self._store.read_states, list(amounts)))
        except WindowfitError:  # The reservation applies `on_store_error`.
            return True
        return all(state.total_count + amounts[counter] <= counter.limit_count for counter, state in states.items())

    @property
    def refusing_quota(self) -> Quota | None:
        """The quota that raised the latest `QuotaExceeded`."""
        return self._refusing_counter.quota if self._refusing_counter else None

    def create_reservation(self, model: str | None, prices: Prices | None) -> QuotaReservation:
        """Return an empty reservation for `model`. Raise `InvalidSetting` if its cost cannot be counted."""
        return QuotaReservation(self._store, self._select_counters(model, prices), self._parent_reservation)

    def reserve_amount(self, reservation: QuotaReservation, worst_case: QuotaAmount) -> Flow[None]:
        """Reserve `worst_case` in every quota. Raise `QuotaExceeded` if one of them has too little left."""
        counters = reservation.counters
        amounts = _encode_amounts(counters, worst_case)
        try:
            exceeded: dict[QuotaCounter, CounterState] = yield Blocking(partial(reservation.acquire_amounts, amounts))
        except WindowfitError as error:
            if all(counter.quota.on_store_error == "allow" for counter in counters):
                return
            # The store's message has its URL, which a client of the proxy must not see.
            raise QuotaUnavailable(
                'Quotas cannot be checked, because the store is unavailable. Retry, or set on_store_error = "allow".',
                _TRANSIENT_RETRY_SECONDS,
                is_transient=True,
            ) from error
        if exceeded:
            errors = {counter: _build_error(counter, state, amounts[counter]) for counter, state in exceeded.items()}
            self._refusing_counter = max(errors, key=lambda counter: errors[counter].retry_after)
            raise errors[self._refusing_counter]

    def count_refusal(self, error: QuotaExceeded) -> None:
        """Count `error`, which ended the call, unless only the reservations of running calls caused it."""
        if self._refusing_counter and not error.is_transient:
            self._store.add_refusal(self._refusing_counter)

    def _get_counters(self) -> list[QuotaCounter]:
        now = datetime.now(UTC)
        return [QuotaCounter(quota, value, quota.get_period(now).end) for quota, value in self._scope_values.items()]

    def _select_counters(self, model: str | None, prices: Prices | None) -> list[QuotaCounter]:
        """Return the counters of tokens and of the currency of `prices`. Raise if the cost would escape every quota."""
        currencies = {quota.unit for quota in self._scope_values} - {TOKEN_UNIT}
        model_name = model or "the model"
        if currencies and not prices:
            raise InvalidSetting(f"A cost quota needs the prices of {model_name}. Set `prices`, such as (2.5, 10).")
        if currencies and prices and prices.currency not in currencies:
            raise InvalidSetting(
                f"The prices of {model_name} are in {prices.currency}, and no cost quota is. "
                f'Add a quota with currency = "{prices.currency}", or set `prices` in {min(currencies)}.'
            )
        units = (TOKEN_UNIT, prices.currency if prices else None)
        return [counter for counter in self._get_counters() if counter.quota.unit in units]


def _get_counter_key(counter: QuotaCounter) -> tuple[str, str]:
    return counter.quota.key, counter.scope_value


def _encode_amounts(counters: Sequence[QuotaCounter], amount: QuotaAmount) -> dict[QuotaCounter, int]:
    counts = {}
    for counter in counters:
        value = amount.token_count if counter.quota.unit == TOKEN_UNIT else amount.cost or 0
        counts[counter] = min(max(counter.quota.encode_amount(value), 0), _MAX_RESERVED_COUNT)
    return counts


def _build_error(counter: QuotaCounter, state: CounterState, required_count: int) -> QuotaExceeded:
    quota = counter.quota
    limit_count = counter.limit_count
    required, remaining, limit = (
        quota.format_amount(quota.decode_amount(count))
        for count in (required_count, max(limit_count - state.total_count, 0), limit_count)
    )
    message = (
        f"The request could use {required}, and the {quota.format_name(counter.scope_value)} "
        f"has {remaining} left of {limit}. "
    )
    if state.used_count + required_count <= limit_count:
        remedy = "Running calls have reserved the rest. Retry when they have ended."
        return QuotaExceeded(message + remedy, _TRANSIENT_RETRY_SECONDS, is_transient=True)
    remedy = "Shorten the request, lower its output limit, or raise the quota."
    if required_count <= limit_count:
        remedy = f"It resets at {counter.period_end:%Y-%m-%d %H:%M} UTC. {remedy}"
    retry_seconds = math.ceil((counter.period_end - datetime.now(UTC)).total_seconds())
    return QuotaExceeded(message + remedy, max(retry_seconds, 1))
