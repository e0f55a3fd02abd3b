"""Converts between records and rows. Both databases accept the row, whatever a client or provider put in the record."""

import hashlib
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from windowfit.calls.record import Record
from windowfit.store.timestamps import MICROSECONDS_PER_SECOND, to_datetime

_UNSTORABLE_PATTERN = re.compile("[\0\ud800-\udfff]")
_MAX_NAME_LENGTH = 200  # keeps each key within the size limit of a PostgreSQL index entry
_MAX_MESSAGE_LENGTH = 1000
_DIGEST_LENGTH = 32
_MAX_COUNT = 2**31 - 1
_COST_LIMIT = 10**9
_DURATION_LIMIT_SECONDS = 1_000_000
_TIME_LIMIT_SECONDS = 2**35  # rejects a current time that is in milliseconds
_PICOS_PER_MICRO = 10**6
_PICOS_PER_UNIT = 10**12

_TEXT_FIELDS = ("id", "tenant", "api", "model", "outcome", "currency")
_BOOLEAN_FIELDS = ("streamed", "fitted", "silently_cut", "shadow")
_COUNT_FIELDS = ("rounds", "retries", "overflows", "expansions")
COST_FIELDS = ("cost", "uncut_cost", "expected_cost")
"""Each is stored in the columns `FIELD_micros` and `FIELD_rest`."""
_NULLABLE_INTEGER_FIELDS = (
    "window",
    "input_budget",
    "output_reserve",
    "output_limit",
    "estimated_input",
    "estimated_output",
    "input_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
    "status",
)
_CUT_FIELDS = ("section", "place", "action", "before", "after", "reason")
"""A cut is stored as an array of these fields, in this order."""


def sanitize_text(value: object, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Return `value` as a string of at most `max_length` characters that both databases accept.

    A string that has to be changed ends in a hash of the original, so distinct values remain distinct.
    """
    text = str(value)
    if len(text) <= max_length and (text.isprintable() or not _UNSTORABLE_PATTERN.search(text)):
        return text
    suffix = "~" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return _UNSTORABLE_PATTERN.sub("\ufffd", text[: max_length - len(suffix)]) + suffix


def decode_cost(cost_micros: int, cost_rest: int) -> Decimal:
    """Return the amount that the two cost columns, or their sums, represent."""
    return Decimal(cost_micros * _PICOS_PER_MICRO + cost_rest) / _PICOS_PER_UNIT


def encode_record(record: Record) -> dict[str, Any]:
    """Return `record` as a row of the calls table. Raise `ValueError` if its time is out of range."""
    if not 0 <= record.time < _TIME_LIMIT_SECONDS:
        raise ValueError(f"Record.time must be in seconds since the epoch; got {record.time!r}")
    cuts = []
    cut_tokens: dict[str, int] = {}
    for cut in record.cuts:
        section = sanitize_text(cut.section)
        reason = sanitize_text(cut.reason, _MAX_MESSAGE_LENGTH)
        cuts.append([section, sanitize_text(cut.place), cut.action, cut.before, cut.after, reason])
        cut_tokens[section] = cut_tokens.get(section, 0) + (_encode_count(cut.before - cut.after) or 0)
    cost_columns: dict[str, int | None] = {}
    for name in COST_FIELDS:
        cost_columns[f"{name}_micros"], cost_columns[f"{name}_rest"] = _encode_cost(getattr(record, name))
    return {
        **{name: _encode_count(getattr(record, name)) for name in _NULLABLE_INTEGER_FIELDS},
        **{name: _encode_count(getattr(record, name)) or 0 for name in _COUNT_FIELDS},
        **{name: sanitize_text(getattr(record, name) or "") for name in _TEXT_FIELDS},
        **{name: bool(getattr(record, name)) for name in _BOOLEAN_FIELDS},
        "time": round(record.time * MICROSECONDS_PER_SECOND),
        "served_model": sanitize_text(record.served_model) if record.served_model else None,
        "stop": sanitize_text(record.stop) if record.stop else None,
        "first_token": _encode_duration(record.first_token),
        "latency": _encode_duration(record.latency),
        **cost_columns,
        "tags": {sanitize_text(name): sanitize_text(value) for name, value in record.tags.items()},
        "sections": {sanitize_text(name): _encode_count(tokens) or 0 for name, tokens in record.sections.items()},
        "cut_count": len(cuts),
        "cut_tokens": cut_tokens,
        "cuts": cuts,
        "notes": [sanitize_text(note, _MAX_MESSAGE_LENGTH) for note in record.notes],
    }


def decode_row(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the `Record` fields of a row of the calls table, as plain values."""
    fields = {
        name: _decode_cost_field(row, name) if name in COST_FIELDS else row[name]
        for name in Record.__dataclass_fields__
    }
    return fields | {
        "time": to_datetime(row["time"]),
        "cuts": [dict(zip(_CUT_FIELDS, cut, strict=False)) for cut in row["cuts"]],
        **{name: row[name] / MICROSECONDS_PER_SECOND for name in ("first_token", "latency") if row[name] is not None},
    }


def _decode_cost_field(row: Mapping[Any, Any], name: str) -> Decimal | None:
    cost_micros = row[f"{name}_micros"]
    return None if cost_micros is None else decode_cost(cost_micros, row[f"{name}_rest"])


def _encode_count(value: object) -> int | None:
    """Return `value` as an integer, or None (unknown) if it is not a number or is out of range."""
    return int(value) if isinstance(value, int | float) and 0 <= value <= _MAX_COUNT else None


def _encode_cost(cost: Decimal | None) -> tuple[int, int] | tuple[None, None]:
    if cost is not None and 0 <= cost < _COST_LIMIT:
        return divmod(round(cost * _PICOS_PER_UNIT), _PICOS_PER_MICRO)
    return None, None


def _encode_duration(seconds: float | None) -> int | None:
    if seconds is not None and 0 <= seconds < _DURATION_LIMIT_SECONDS:
        return round(seconds * MICROSECONDS_PER_SECOND)
    return None
