"""Parses numeric arguments, and serializes results as text and JSON."""

import json
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from windowfit.errors import InvalidSetting

_MIN_POSITIVE_AMOUNT = Decimal("1e-9")
_MAX_AMOUNT = 10**12
_MIN_COST_DECIMALS = 2
_MIN_COST_SIGNIFICANT_DIGITS = 3


def parse_amount(name: str, value: object, *, can_be_zero: bool = True) -> Decimal:
    """Return the argument `name` as a `Decimal`. Raise `InvalidSetting` if `value` is not a number in range."""
    try:
        amount = Decimal(str(value))  # Converting through str makes the float 0.1 exactly one tenth.
        if _MIN_POSITIVE_AMOUNT <= amount <= _MAX_AMOUNT or (can_be_zero and amount == 0):
            return amount
    except InvalidOperation:
        pass
    lower_bound = "from 0" if can_be_zero else "above 0 and"
    raise InvalidSetting(f"{name} must be a number {lower_bound} up to {_MAX_AMOUNT:,}; got {value!r}.")


def to_number(value: Decimal) -> int | float:
    """Return `value` as an int if it is integral, or else as a float."""
    return int(value) if value == int(value) else float(value)


def format_money(amount: Decimal | None, currency: str | None) -> str:
    """Return `amount` with two decimals, or three significant digits if that is more, so that it never rounds to 0."""
    if amount is None:
        return "unknown"
    decimals = _MIN_COST_DECIMALS
    if amount:
        decimals = max(decimals, _MIN_COST_SIGNIFICANT_DIGITS - 1 - amount.adjusted())
    text = f"{abs(amount):,.{decimals}f}"
    if currency == "USD":
        text = f"${text}"
    elif currency:
        text = f"{text} {currency}"
    return f"-{text}" if amount < 0 else text


def to_json(value: Any, indent: int | None = None) -> str:
    """Return a result of this package as JSON. Money becomes a number, and a time becomes an ISO 8601 string."""
    return json.dumps(value, indent=indent, default=_encode_value)


def _encode_value(value: datetime | Decimal) -> str | float:
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else float(value)
