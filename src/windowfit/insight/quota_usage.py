"""What each quota has used and has left in a period, and a forecast for the end of that period."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from windowfit.calls.quota_store import CounterState
from windowfit.quotas import Period, Quota, validate_quotas
from windowfit.store.quota_counters import CounterUsage
from windowfit.store.rows import sanitize_text
from windowfit.store.store import Store

_MIN_FORECAST_SHARE = 0.02
"""There is no forecast before this share of the period has elapsed, because a single call would dominate it."""


def get_quota_usage(
    store: Store, quotas: Sequence[Quota], *, time: datetime | None = None, min_share: float = 0
) -> list[dict[str, Any]]:
    """Return an entry for each of `quotas` and each of its tenants or tag values, the fullest of a quota first.

    `time` selects the period, and defaults to now. An entry is omitted if it has refused no call and has used less than
    `min_share` of its limit. A quota without usage has one entry, whose `value` is None.
    """
    now = datetime.now(UTC)
    entries = []
    for quota in validate_quotas("quotas", quotas):
        period = quota.get_period(time or now)
        min_limit_count = min(quota.get_limit_count(scope_value) for scope_value in (None, *quota.limits))
        usage_by_value = store.quota_counters.read_usage(quota, period.end, int(min_share * min_limit_count))
        configured_values = {sanitize_text(scope_value): scope_value for scope_value in quota.limits}
        quota_entries = [
            _build_entry(quota, configured_values.get(stored_value, stored_value), usage, period, now)
            for stored_value, usage in sorted(usage_by_value.items())
        ] or [_build_entry(quota, None, CounterUsage(CounterState(), 0), period, now)]
        quota_entries.sort(key=lambda entry: -entry["share"])
        entries += [entry for entry in quota_entries if entry["share"] >= min_share or entry["refusals"]]
    return entries


def _build_entry(
    quota: Quota, scope_value: str | None, usage: CounterUsage, period: Period, now: datetime
) -> dict[str, Any]:
    state = usage.state
    limit_count = quota.get_limit_count(scope_value)
    elapsed_time = min(now, period.end) - period.start
    elapsed_share = elapsed_time / (period.end - period.start)
    forecast = None
    exhaustion_time = None
    if elapsed_share >= _MIN_FORECAST_SHARE:
        forecast_count = round(state.used_count / elapsed_share)
        forecast = quota.decode_amount(forecast_count)
        if state.used_count < limit_count < forecast_count:
            exhaustion_time = period.start + elapsed_time * (limit_count / state.used_count)
    return {
        "scope": quota.scope,
        "value": None if quota.scope == "all" else scope_value,
        "period": quota.period,
        "unit": quota.unit,
        "limit": quota.decode_amount(limit_count),
        "used": quota.decode_amount(state.used_count),
        "reserved": quota.decode_amount(state.reserved_count),
        "left": quota.decode_amount(max(limit_count - state.total_count, 0)),
        "share": state.used_count / limit_count,
        "refusals": usage.refusal_count,
        "is_stepped_down": quota.should_step_down(scope_value, state.used_count),
        "forecast": forecast,
        "exhaustion_time": exhaustion_time,
        "start_time": period.start,
        "reset_time": period.end,
    }
