"""Histograms of rounded values, in a packed form that is fast to merge.

Rounding leaves a fixed set of buckets, so the histograms of an aggregate are an array of counters, interleaved by
measure. The packed form is that array as one large integer, and one integer addition merges all of its counters.
Merging dicts would take a Python loop iteration for each value.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa


class _BucketRange(NamedTuple):
    """Values from `start` up to the start of the next range are rounded to a multiple of `step`."""

    start: int
    step: int


# A range starts at 50 times its step, so a step is at most 2% of the value. Steps of 2, 5 and 10 times a power of ten
# leave round numbers unchanged.
_MIN_STEPS_PER_VALUE = 50
_DECADE_COUNT = 13
_STEPS = [factor * 10**exponent for exponent in range(_DECADE_COUNT) for factor in (2, 5, 10)]
_BUCKET_RANGES = [_BucketRange(0, 1), *(_BucketRange(_MIN_STEPS_PER_VALUE * step, step) for step in _STEPS)]
_BUCKETS = [value for lower, upper in pairwise(_BUCKET_RANGES) for value in range(lower.start, upper.start, lower.step)]
_BUCKET_INDEXES = {value: index for index, value in enumerate(_BUCKETS)}
_COUNTER_BYTES = 4


def round_to_bucket(
    value: sa.ColumnElement[Any], ranges: Sequence[_BucketRange] = _BUCKET_RANGES
) -> sa.ColumnElement[Any]:
    """Return a SQL expression for the bucket nearest to `value`. Its nested CASEs are a binary search of `ranges`."""
    if len(ranges) == 1:
        step = ranges[0].step
        return (value + _build_literal(step // 2)) // _build_literal(step) * _build_literal(step)
    middle = len(ranges) // 2
    return sa.case(
        (value < _build_literal(ranges[middle].start), round_to_bucket(value, ranges[:middle])),
        else_=round_to_bucket(value, ranges[middle:]),
    )


def compress_histograms(histograms: Sequence[Mapping[int, int]]) -> bytes:
    """Return the stored form of `histograms`, each of which maps buckets to counts."""
    histogram_count = len(histograms)
    counts_by_index = {
        _BUCKET_INDEXES[bucket] * histogram_count + histogram_index: count
        for histogram_index, histogram in enumerate(histograms)
        for bucket, count in histogram.items()
    }
    counters = [counts_by_index.get(index, 0) for index in range(max(counts_by_index, default=0) + 1)]
    return zlib.compress(struct.pack(f"<{len(counters)}I", *counters))


def decompress_histograms(compressed: bytes) -> int:
    """Return the packed form of stored histograms."""
    return int.from_bytes(zlib.decompress(compressed), "little")


def unpack_histograms(packed: int, histogram_count: int) -> list[dict[int, int]]:
    """Return the `histogram_count` histograms in `packed`, which is a packed form or a sum of packed forms."""
    counter_count = packed.bit_length() // (8 * _COUNTER_BYTES) + 1
    counters = struct.unpack(f"<{counter_count}I", packed.to_bytes(counter_count * _COUNTER_BYTES, "little"))
    return [
        {bucket: count for bucket, count in zip(_BUCKETS, counters[index::histogram_count], strict=False) if count}
        for index in range(histogram_count)
    ]


def _build_literal(value: int) -> sa.ColumnElement[int]:
    return sa.literal_column(str(value), sa.BigInteger)
