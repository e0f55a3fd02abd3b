"""Sums and histograms of calls, computed by the database. Aggregates can be merged, so they can be kept as rollups."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from windowfit.store import histograms
from windowfit.store.database import Database
from windowfit.store.filters import build_dimension_column
from windowfit.store.rows import COST_FIELDS
from windowfit.store.schema import calls

WINDOW_USE_SCALE = 10_000
"""The value of `WINDOW_USE` for a full context window."""

# Reported usage is summed over all rounds of a call, so it is the size of one prompt only if there was one round.
_PROMPT_TOKENS = sa.case(
    (calls.c.rounds > 1, calls.c.estimated_input),
    else_=sa.func.coalesce(calls.c.input_tokens, calls.c.estimated_input),
)
_USED_WINDOW_TOKENS = _PROMPT_TOKENS + sa.func.coalesce(calls.c.output_reserve, 0)
WINDOW_USE = _USED_WINDOW_TOKENS * WINDOW_USE_SCALE // sa.func.nullif(calls.c.window, 0, type_=sa.BigInteger)

_IS_BILLABLE = calls.c.outcome.in_([sa.literal("answered"), sa.literal("cancelled")])
# A size is the reported usage, or else the estimate. OpenAI's streams report no usage unless the request asks for it.
_INPUT_SIZE = sa.func.coalesce(calls.c.input_tokens, sa.case((_IS_BILLABLE, calls.c.estimated_input)))
OUTPUT_SIZE = sa.func.coalesce(
    calls.c.output_tokens + calls.c.estimated_output, calls.c.output_tokens, calls.c.estimated_output
)

# Stored rollups depend on the keys of these tables, and on the order of `MEASURES`.
MEASURES: dict[str, sa.ColumnElement[Any]] = {
    "input_tokens": calls.c.input_tokens,
    "cached_tokens": calls.c.cached_tokens,
    "output_tokens": calls.c.output_tokens,
    "input_size": _INPUT_SIZE,
    "output_size": OUTPUT_SIZE,
    "total_size": _INPUT_SIZE + OUTPUT_SIZE,
    "first_token": calls.c.first_token,
    # Refusals and errors return quickly. Including them would lower the latency of a failing service.
    "latency": sa.case((calls.c.outcome == "answered", calls.c.latency)),
    "window_use": WINDOW_USE,
}
_ROUNDED_MEASURES = {name: histograms.round_to_bucket(measure) for name, measure in MEASURES.items()}


def _count_where(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    return sa.func.count().filter(condition)


_SUMS = {
    **{f"total:{name}": sa.func.sum(measure) for name, measure in MEASURES.items()},
    **{f"count:{name}": sa.func.count(measure) for name, measure in MEASURES.items()},
    **{name: sa.func.sum(calls.c[name]) for name in ("cache_write_tokens", "reasoning_tokens", "retries")},
    "unpriced": _count_where(_IS_BILLABLE & calls.c.cost_micros.is_(None)),
    "unsized": _count_where(_IS_BILLABLE & MEASURES["total_size"].is_(None)),
    "unreported": _count_where(_IS_BILLABLE & (calls.c.input_tokens + calls.c.output_tokens).is_(None)),
    "overflowed": _count_where((calls.c.overflows > 0) | (calls.c.outcome == "overflow")),
    "silently_cut": _count_where(calls.c.silently_cut),
    "unfitted": _count_where(~calls.c.fitted),
    "sectioned": _count_where(calls.c.estimated_input.is_not(None)),
    "cut_calls": _count_where(calls.c.cut_count > 0),
    "shadow_calls": _count_where(calls.c.shadow),
    "shadow_cut_calls": _count_where(calls.c.shadow & (calls.c.cut_count > 0)),
    "expansions": sa.func.sum(calls.c.expansions),
    "expanded_calls": _count_where(calls.c.expansions > 0),
}


def _build_saving_sums(mode: str, is_in_mode: sa.ColumnElement[bool]) -> dict[str, sa.ColumnElement[Any]]:
    """Return the count and the cost sums of the billable calls for which all of `COST_FIELDS` are known."""
    has_costs = sa.and_(*(calls.c[f"{name}_micros"].is_not(None) for name in COST_FIELDS))
    is_compared = is_in_mode & _IS_BILLABLE & has_costs
    column_names = [f"{name}_{part}" for name in COST_FIELDS for part in ("micros", "rest")]
    return {
        f"{mode}_compared": _count_where(is_compared),
        **{f"{mode}_{name}": sa.func.sum(calls.c[name]).filter(is_compared) for name in column_names},
    }


_SUMS_BY_CURRENCY = {
    "priced": sa.func.count(calls.c.cost_micros),
    "cost_micros": sa.func.sum(calls.c.cost_micros),
    "cost_rest": sa.func.sum(calls.c.cost_rest),
    **_build_saving_sums("enforced", ~calls.c.shadow),
    **_build_saving_sums("shadow", calls.c.shadow),
}


@dataclass(slots=True)
class Aggregate:
    """The sums and histograms of a group of calls."""

    sums: Counter[str] = field(default_factory=Counter)
    """A key is a plain name, or `PREFIX:NAME` as in `stop:length`."""
    value_counts: defaultdict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """For each measure, the number of calls with each value."""
    packed_histograms: int = 0
    """Additional value counts that come from rollups, in the packed form of `store.histograms`."""

    def merge_from(self, other: Aggregate) -> None:
        self.sums.update(other.sums)
        self.packed_histograms += other.packed_histograms
        for measure, counts in other.value_counts.items():
            _add_counts(self.value_counts[measure], counts)

    def get_sums_by_prefix(self, prefix: str) -> dict[str, int]:
        """Return the sums whose keys are `prefix:NAME`, by NAME."""
        prefix += ":"
        return {key.removeprefix(prefix): total for key, total in self.sums.items() if key.startswith(prefix)}

    def build_histograms(self, measures: Collection[str]) -> dict[str, dict[int, int]]:
        """Return a histogram for each name in `MEASURES`. It is empty unless the name is in `measures`."""
        unpacked = histograms.unpack_histograms(self.packed_histograms, len(MEASURES))
        by_measure = dict(zip(MEASURES, unpacked, strict=True))
        for measure, counts in self.value_counts.items():
            _add_counts(by_measure[measure], counts)
        return {measure: counts if measure in measures else {} for measure, counts in by_measure.items()}

    def to_rollup(self) -> dict[str, Any]:
        """Return the `sums` and `histograms` columns of a rollup row."""
        compressed = histograms.compress_histograms([self.value_counts[measure] for measure in MEASURES])
        return {"sums": self.sums, "histograms": compressed}

    @classmethod
    def from_rollup(cls, sums: dict[str, int], compressed: bytes | None) -> Self:
        return cls(Counter(sums), packed_histograms=histograms.decompress_histograms(compressed) if compressed else 0)


def _add_counts(target: dict[int, int], source: dict[int, int]) -> None:
    get_count = target.get
    for value, count in source.items():
        target[value] = get_count(value, 0) + count


class GroupKey(NamedTuple):
    period_start: int
    """A timestamp, or 0 if calls are not grouped by time."""
    model: str
    dimension_value: str
    """Empty if calls are not grouped by a dimension."""


class _AggregateBuilder:
    """Runs GROUP BY queries over the same calls, and adds their rows to one `Aggregate` for each group."""

    def __init__(
        self, connection: sa.Connection, condition: sa.ColumnElement[bool], key_columns: Sequence[sa.Label[Any]]
    ) -> None:
        self._connection = connection
        self._condition = condition
        self._key_columns = key_columns
        self.aggregates: defaultdict[tuple[Any, ...], Aggregate] = defaultdict(Aggregate)

    def add_sums(self) -> None:
        rows = self._query_groups(
            [calls.c.outcome, calls.c.stop, calls.c.currency],
            [sa.func.count(), *_SUMS.values(), *_SUMS_BY_CURRENCY.values()],
        )
        for aggregate, (outcome, stop, currency, call_count, *totals) in rows:
            aggregate.sums["requests"] += call_count
            aggregate.sums[f"outcome:{outcome}"] += call_count
            if stop:
                aggregate.sums[f"stop:{stop}"] += call_count
            names = [*_SUMS, *(f"{name}:{currency}" for name in _SUMS_BY_CURRENCY)]
            aggregate.sums.update({name: int(total) for name, total in zip(names, totals, strict=True) if total})

    def add_histogram(self, measure: str, column: sa.ColumnElement[Any]) -> None:
        for aggregate, (value, call_count) in self._query_groups([column], [sa.func.count()]):
            if value is not None:
                aggregate.value_counts[measure][value] = call_count

    def add_section_sums(self, prefix: str, entries: sa.TableValuedAlias, *conditions: sa.ColumnElement[bool]) -> None:
        """Add `{prefix}_calls:SECTION` and `{prefix}_tokens:SECTION`. `entries` maps sections to token counts."""
        rows = self._query_groups(
            [entries.c.key],
            [sa.func.count(), sa.func.sum(sa.cast(entries.c.value, sa.BigInteger))],
            source=calls.join(entries, sa.true()),
            conditions=conditions,
        )
        for aggregate, (section, call_count, token_count) in rows:
            aggregate.sums[f"{prefix}_calls:{section}"] += call_count
            aggregate.sums[f"{prefix}_tokens:{section}"] += int(token_count)

    def _query_groups(
        self,
        subgroup_columns: Sequence[sa.ColumnElement[Any]],
        value_columns: Sequence[sa.ColumnElement[Any]],
        source: sa.FromClause = calls,
        conditions: Sequence[sa.ColumnElement[bool]] = (),
    ) -> Iterator[tuple[Aggregate, Sequence[Any]]]:
        """Return each row's aggregate, paired with the row's `subgroup_columns` and `value_columns`."""
        labels = [column.label(f"subgroup_{index}") for index, column in enumerate(subgroup_columns)]
        group_columns = [*self._key_columns, *labels]
        query = sa.select(*group_columns, *value_columns).select_from(source).where(self._condition, *conditions)
        rows = self._connection.execute(query.group_by(*group_columns)).all()
        key_length = len(self._key_columns)
        return ((self.aggregates[row[:key_length]], row[key_length:]) for row in rows)


def aggregate_calls(
    database: Database,
    connection: sa.Connection,
    condition: sa.ColumnElement[bool],
    *,
    period: int = 0,
    dimension: str = "",
    measures: Collection[str] = tuple(MEASURES),
    is_exact: bool = False,
) -> dict[GroupKey, Aggregate]:
    """Aggregate the calls that match `condition` by model, by `dimension`, and by intervals of `period` microseconds.

    Each of `measures` gets a histogram. Unless `is_exact`, its values are rounded by less than 1%, which bounds the
    number of distinct values.
    """
    key_columns = {"model": calls.c.model.label("group_model")}
    if period:
        key_columns["period_index"] = (calls.c.time // period).label("group_period")
    if dimension:
        key_columns["dimension_value"] = build_dimension_column(database, dimension).label("group_value")

    builder = _AggregateBuilder(connection, condition, list(key_columns.values()))
    builder.add_sums()
    if not builder.aggregates:
        return {}
    measure_columns = MEASURES if is_exact else _ROUNDED_MEASURES
    for measure in measures:
        builder.add_histogram(measure, measure_columns[measure])
    builder.add_section_sums("section", database.expand_json_object(calls.c.sections))
    builder.add_section_sums("cut", database.expand_json_object(calls.c.cut_tokens), calls.c.cut_count > 0)

    aggregates = {}
    for key_values, aggregate in builder.aggregates.items():
        key = dict(zip(key_columns, key_values, strict=True))
        period_start = key.get("period_index", 0) * period
        aggregates[GroupKey(period_start, key["model"], key.get("dimension_value", ""))] = aggregate
    return aggregates
