"""Limits on the cost or tokens of all calls in an hour, a day or a month. `calls.quota_limiter` enforces them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, Literal, NamedTuple

from windowfit import validation
from windowfit.errors import InvalidSetting
from windowfit.prices import DEFAULT_CURRENCY, validate_currency

TOKEN_UNIT = "tokens"
_TAG_SCOPE_PREFIX = "tag:"
_COUNTS_PER_CURRENCY_UNIT = 10**9
_MIN_COST = Decimal(1) / _COUNTS_PER_CURRENCY_UNIT
# Both maximums keep a counter within a 64-bit integer.
_MAX_COST = 10**9
_MAX_TOKENS = 10**15
_MAX_RESERVATION_SECONDS = 86_400
_LONGEST_MONTH = timedelta(days=31)


class Period(NamedTuple):
    start: datetime
    end: datetime


@dataclass(frozen=True, kw_only=True)
class StepDown:
    """The cheaper settings that apply once the share `at` of a quota is used, and before a call is refused."""

    at: float = 0.8
    max_input: int | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        _validate_share("step_down.at", self.at)
        if self.max_input is None and self.model is None:
            raise InvalidSetting("step_down needs max_input, model or both.")
        if self.max_input is not None:
            validation.validate_tokens("step_down.max_input", self.max_input)
        if self.model is not None and not (isinstance(self.model, str) and self.model.strip()):
            raise InvalidSetting(f"step_down.model must be the name of a model; got {self.model!r}.")


@dataclass(frozen=True, kw_only=True)
class Quota:
    """At most `max_cost` or `max_tokens` in each `period` (UTC), for each value of `scope`. See docs/quotas.md."""

    scope: str = "all"
    period: Literal["hour", "day", "month"]
    max_cost: Decimal | float | str | None = None
    max_tokens: int | None = None
    currency: str = DEFAULT_CURRENCY
    limits: Mapping[str, Decimal | float | str] = field(default_factory=dict, hash=False)
    """Replaces the limit for these tenants or tag values."""
    step_down: StepDown | None = None
    thresholds: Sequence[float] = (0.8,)
    on_store_error: Literal["refuse", "allow"] = "refuse"
    reservation_seconds: int = 900
    on_expiry: Literal["charge", "release"] = "charge"

    def __post_init__(self) -> None:
        values = self.__dict__
        for name, validate in _VALIDATORS.items():
            values[name] = validate(name, values[name])
        if (self.max_cost is None) == (self.max_tokens is None):
            raise InvalidSetting("max_cost or max_tokens must be set, and not both. Use two quotas to limit both.")
        if not isinstance(self.limits, Mapping) or (self.limits and self.scope == "all"):
            raise InvalidSetting('limits must be a table of limits by tenant or tag value, and scope not "all".')
        limit_name = "max_tokens" if self.max_cost is None else "max_cost"
        validate_limit = _validate_max_tokens if self.max_cost is None else _validate_max_cost
        values[limit_name] = validate_limit(limit_name, values[limit_name])
        values["limits"] = {
            str(scope_value): validate_limit(f'limits."{scope_value}"', limit)
            for scope_value, limit in self.limits.items()
        }

    @property
    def unit(self) -> str:
        """`TOKEN_UNIT`, or a currency code."""
        return TOKEN_UNIT if self.max_cost is None else self.currency

    @property
    def key(self) -> str:
        """Identifies the quota's counters in the store. It omits the limit, so changing that keeps the usage."""
        return f"{self.period}/{self.unit}/{self.scope}"

    def get_scope_value(self, tenant: str, tags: Mapping[str, str]) -> str:
        """Return the tenant or tag value whose counter a call uses. Calls without one share the empty string."""
        if self.scope == "all":
            return ""
        return tenant if self.scope == "tenant" else tags.get(self.scope.removeprefix(_TAG_SCOPE_PREFIX), "")

    def get_limit_count(self, scope_value: str | None) -> int:
        """Return the limit of `scope_value` as a counter value. None selects the default limit."""
        own_limit = None if scope_value is None else self.limits.get(scope_value)
        return self.encode_amount(Decimal(own_limit or self.max_cost or self.max_tokens or 0))

    def should_step_down(self, scope_value: str | None, used_count: int) -> bool:
        return self.step_down is not None and used_count / self.get_limit_count(scope_value) >= self.step_down.at

    def get_period(self, time: datetime) -> Period:
        """Return the hour, day or month that contains `time`."""
        start = time.astimezone(UTC).replace(minute=0, second=0, microsecond=0)
        if self.period == "hour":
            return Period(start, start + timedelta(hours=1))
        if self.period == "day":
            start = start.replace(hour=0)
            return Period(start, start + timedelta(days=1))
        start = start.replace(day=1, hour=0)
        return Period(start, (start + _LONGEST_MONTH).replace(day=1))

    def encode_amount(self, amount: Decimal | int) -> int:
        """Return `amount` as a counter value: tokens, or billionths of the currency, rounded up."""
        return math.ceil(amount if self.unit == TOKEN_UNIT else amount * _COUNTS_PER_CURRENCY_UNIT)

    def decode_amount(self, count: int) -> Decimal | int:
        return count if self.unit == TOKEN_UNIT else Decimal(count) / _COUNTS_PER_CURRENCY_UNIT

    def format_amount(self, amount: Decimal | int) -> str:
        return f"{Decimal(amount).normalize():,f} {self.unit}"

    def format_name(self, scope_value: str) -> str:
        """Return a noun phrase such as `daily quota of tenant 'north'`."""
        adjective = {"hour": "hourly", "day": "daily", "month": "monthly"}[self.period]
        scope_name = self.scope.removeprefix(_TAG_SCOPE_PREFIX)
        if self.scope == "all":
            return f"{adjective} quota of all calls"
        if not scope_value:
            return f"{adjective} quota of calls with no {scope_name}"
        return f"{adjective} quota of {scope_name} {scope_value!r}"


def validate_quotas(path: str, value: object) -> tuple[Quota, ...]:
    """Return `value`, a list of `Quota` objects or of tables with their fields, as a tuple of quotas."""
    if not isinstance(value, list | tuple):
        raise InvalidSetting(f"{path} must be a list of quotas. In TOML, start each with [[quotas]]; got {value!r}.")
    quotas: dict[str, Quota] = {}
    for index, item in enumerate(value):
        quota = item if isinstance(item, Quota) else _parse_quota(f"{path}[{index}]", item)
        if quota.key in quotas:
            raise InvalidSetting(f"{path}[{index}] has the scope, period and unit of an earlier quota. Remove one.")
        quotas[quota.key] = quota
    return tuple(quotas.values())


def _parse_quota(path: str, table: object) -> Quota:
    values = validation.validate_table(path, table, [setting.name for setting in fields(Quota)])
    if "period" not in values:
        raise InvalidSetting(f'{path}.period is missing. Set it to "hour", "day" or "month".')
    try:
        return Quota(**values)
    except InvalidSetting as error:
        raise InvalidSetting(f"{path}.{error}") from None


def _validate_scope(path: str, value: object) -> str:
    kind, _, tag = str(value).partition(":")
    if kind.strip().lower() == "tag" and tag.strip() and tag.isprintable():
        return _TAG_SCOPE_PREFIX + tag.strip()
    return validation.validate_choice(path, value, ("all", "tenant", "tag:NAME"))


def _validate_max_cost(path: str, value: object) -> Decimal:
    amount = validation.validate_money(path, value)
    if not _MIN_COST <= amount <= _MAX_COST:
        raise InvalidSetting(f"{path} must be from {_MIN_COST:f} to {_MAX_COST:,}; got {value!r}.")
    return amount


def _validate_positive_integer(path: str, value: object, maximum: int) -> int:
    if type(value) is not int or not 1 <= value <= maximum:
        raise InvalidSetting(f"{path} must be an integer from 1 to {maximum:,}; got {value!r}.")
    return value


def _validate_share(path: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise InvalidSetting(f"{path} must be a fraction above 0 and at most 1, such as 0.8; got {value!r}.")
    return float(value)


def _validate_thresholds(path: str, value: object) -> tuple[float, ...]:
    shares = value if isinstance(value, list | tuple) else [value]
    return tuple(sorted({_validate_share(path, share) for share in shares}))


def _validate_step_down(path: str, value: object) -> StepDown | None:
    if value is None or isinstance(value, StepDown):
        return value
    return StepDown(**validation.validate_table(path, value, [setting.name for setting in fields(StepDown)]))


_validate_max_tokens = partial(_validate_positive_integer, maximum=_MAX_TOKENS)
_VALIDATORS: dict[str, Callable[[str, object], object]] = {
    "scope": _validate_scope,
    "period": partial(validation.validate_choice, choices=("hour", "day", "month")),
    "currency": validate_currency,
    "step_down": _validate_step_down,
    "thresholds": _validate_thresholds,
    "on_store_error": partial(validation.validate_choice, choices=("refuse", "allow")),
    "reservation_seconds": partial(_validate_positive_integer, maximum=_MAX_RESERVATION_SECONDS),
    "on_expiry": partial(validation.validate_choice, choices=("charge", "release")),
}
