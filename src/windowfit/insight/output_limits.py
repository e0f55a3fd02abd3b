"""Proposes an output limit for each task from the lengths of its replies."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from windowfit.store.aggregates import OUTPUT_SIZE
from windowfit.store.filters import TAG_PREFIX, Filter, build_dimension_column
from windowfit.store.schema import calls
from windowfit.store.store import Store

_HEADROOM_FACTOR = 1.2
_LIMIT_STEP_TOKENS = 16
_P99_TAIL_PROBABILITY = 0.01
_FLOAT_TOLERANCE = 1e-9


@dataclass
class _ReplyLengths:
    """The number of replies of one task with each length in tokens, and the task's largest output limit."""

    complete: Counter[int] = field(default_factory=Counter)
    truncated: Counter[int] = field(default_factory=Counter)
    max_limit: int = 0

    def estimate_p99(self) -> int | None:
        """Return the Kaplan-Meier estimate of the P99 length, or None if too many replies were truncated.

        A truncated reply is a censored observation: its full length is only known to be larger. Omitting it or using
        its truncated length would underestimate the P99, so its weight is redistributed to the longer replies.
        """
        remaining_count = self.complete.total() + self.truncated.total()
        survival_probability = 1.0
        for length in sorted(self.complete.keys() | self.truncated.keys()):
            survival_probability *= 1 - self.complete[length] / remaining_count
            if survival_probability <= _P99_TAIL_PROBABILITY + _FLOAT_TOLERANCE:
                return length
            remaining_count -= self.complete[length] + self.truncated[length]
        return None


def advice(store: Store, where: Filter | None = None, tag: str = "task", min_calls: int = 50) -> list[dict[str, Any]]:
    """Return a proposed output limit for each value of `tag`. If `where` has no `since`, use the last 7 days."""
    lengths_by_task = _read_reply_lengths(store, (where or Filter()).with_default_range(days=7), tag)
    proposals = [_build_proposal(task, lengths, min_calls) for task, lengths in sorted(lengths_by_task.items())]
    return sorted(proposals, key=lambda proposal: -proposal["calls"])


def _read_reply_lengths(store: Store, where: Filter, tag: str) -> dict[str, _ReplyLengths]:
    length_column = sa.func.coalesce(OUTPUT_SIZE, sa.case((calls.c.stop == "length", calls.c.output_limit)))
    task_column = build_dimension_column(store.database, TAG_PREFIX + tag)
    key_columns = [task_column.label("task"), calls.c.stop, length_column.label("length")]
    has_reply_length = calls.c.stop.in_(["stop", "tool_call", "length"]) & length_column.is_not(None)
    query: Any = (
        sa.select(*key_columns, sa.func.count(), sa.func.max(calls.c.output_limit))
        .where(where.build_condition(store.database), has_reply_length)
        .group_by(*key_columns)
    )
    lengths_by_task: defaultdict[str, _ReplyLengths] = defaultdict(_ReplyLengths)
    with store.database.begin_read() as connection:
        for task, stop, length, reply_count, limit in connection.execute(query):
            lengths = lengths_by_task[task]
            counts = lengths.truncated if stop == "length" else lengths.complete
            counts[length] += reply_count
            lengths.max_limit = max(lengths.max_limit, limit or 0)
    return lengths_by_task


def _build_proposal(task: str, lengths: _ReplyLengths, min_calls: int) -> dict[str, Any]:
    truncated_count = lengths.truncated.total()
    reply_count = truncated_count + lengths.complete.total()
    p99 = lengths.estimate_p99() if reply_count >= min_calls else None
    if reply_count < min_calls:
        proposed_limit = None
        message = f"Too few replies to tell: {reply_count:,}, and {min_calls:,} are needed."
    elif p99 is None:
        proposed_limit = _round_up_limit(2 * max(lengths.truncated))
        message = (
            f"{truncated_count / reply_count:.1%} of replies were cut, so their real length is unknown. "
            f"Try {proposed_limit:,}, and look again."
        )
    else:
        proposed_limit = _round_up_limit(_HEADROOM_FACTOR * p99)
        message = f"99% of replies need at most {p99:,} tokens. A limit of {proposed_limit:,} leaves a fifth to spare"
        freed_tokens = lengths.max_limit - proposed_limit
        message += f", and frees {freed_tokens:,} for input." if freed_tokens > 0 else "."
    return {
        "task": task or None,
        "calls": reply_count,
        "cut_replies": truncated_count,
        "limit": lengths.max_limit or None,
        "p99": p99,
        "proposed": proposed_limit,
        "message": message,
    }


def _round_up_limit(tokens: float) -> int:
    return _LIMIT_STEP_TOKENS * max(1, math.ceil(tokens / _LIMIT_STEP_TOKENS))
