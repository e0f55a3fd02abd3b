"""Computes the concurrency, token rate and KV cache size that a given load requires."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

from windowfit.errors import InvalidSetting
from windowfit.insight.serialization import parse_amount
from windowfit.prices import Amount

_LEVELS = ("mean", "p50", "p95", "p99")
_FREE_SLOT_PROBABILITY = 0.99
_MAX_POISSON_MEAN = 500  # Above this, the Poisson sum would underflow, and the normal approximation is accurate.
_BYTES_PER_GIB = 2**30

type Distribution = Amount | Sequence[Amount]
"""One number, or the P50, P95 and P99 as a sequence or as a string such as "3000/6000/9000"."""
type ValuesByLevel = Mapping[str, float | None]


def capacity(
    per_minute: Amount,
    input: Distribution,
    output: Distribution,
    latency: Distribution | None = None,
    *,
    kv_tokens: Amount | None = None,
) -> dict[str, Any]:
    """Return the capacity that `per_minute` requests require, and how many of them fit a KV cache of `kv_tokens`.

    `input` and `output` are in tokens, and `latency` is in seconds.
    """
    return compute_requirements(
        per_minute=per_minute,
        input_tokens=_parse_distribution("input", input),
        output_tokens=_parse_distribution("output", output),
        latency_seconds=dict.fromkeys(_LEVELS) if latency is None else _parse_distribution("latency", latency),
        kv_tokens=kv_tokens,
    )


def kv_tokens_in(gib: Amount, layers: int, kv_heads: int, head_size: int, bytes_each: Amount = 2) -> int:
    """Return the number of tokens in a KV cache of `gib` GiB. A token has a key and a value per KV head and layer."""
    shape = {"layers": layers, "kv_heads": kv_heads, "head_size": head_size, "bytes_each": bytes_each}
    bytes_per_token = 2 * math.prod(parse_amount(name, value, can_be_zero=False) for name, value in shape.items())
    return int(parse_amount("gib", gib, can_be_zero=False) * _BYTES_PER_GIB / bytes_per_token)


def compute_requirements(
    *,
    per_minute: Amount | None,
    input_tokens: ValuesByLevel,
    output_tokens: ValuesByLevel,
    latency_seconds: ValuesByLevel,
    kv_tokens: Amount | None,
) -> dict[str, Any]:
    """Return the result of `capacity`.

    Each level assumes that every request has that level's size and latency. `mean` is the expected load.
    """
    rate = None if per_minute is None else float(parse_amount("per_minute", per_minute))
    cache_tokens = None if kv_tokens is None else float(parse_amount("kv_tokens", kv_tokens, can_be_zero=False))
    levels = {}
    for level in _LEVELS:
        input_size, output_size = input_tokens[level], output_tokens[level]
        tokens = None if input_size is None or output_size is None else input_size + output_size
        latency = latency_seconds[level]
        concurrent = None if rate is None or latency is None else rate * latency / 60  # Little's law
        levels[level] = {
            "input": input_size,
            "output": output_size,
            "latency": latency,
            "concurrent": concurrent,
            "tokens_per_minute": None if rate is None or tokens is None else rate * tokens,
            "kv_tokens": None if concurrent is None or tokens is None else math.ceil(math.ceil(concurrent) * tokens),
            "fit_in_cache": int(cache_tokens // tokens) if cache_tokens and tokens else None,
        }
    mean_concurrency = levels["mean"]["concurrent"]
    slot_count = None if mean_concurrency is None else _compute_slot_count(mean_concurrency)
    return {"per_minute": rate, "levels": levels, "slots": slot_count}


def _compute_slot_count(mean_concurrency: float) -> int:
    """Return the number of slots with which 99% of requests start immediately.

    With independent arrivals, the number of requests in flight has a Poisson distribution.
    """
    if mean_concurrency > _MAX_POISSON_MEAN:
        distribution = NormalDist(mean_concurrency, math.sqrt(mean_concurrency))
        return math.ceil(distribution.inv_cdf(_FREE_SLOT_PROBABILITY)) + 1
    busy_count = 0
    probability = math.exp(-mean_concurrency)
    cumulative_probability = probability
    while cumulative_probability < _FREE_SLOT_PROBABILITY:
        busy_count += 1
        probability *= mean_concurrency / busy_count
        cumulative_probability += probability
    return busy_count + 1


def _parse_distribution(name: str, distribution: Distribution) -> dict[str, float]:
    """Return the argument `name` by level. The P50 is also used as the mean."""
    amounts: Sequence[Amount]
    if isinstance(distribution, str):
        amounts = distribution.split("/")
    elif isinstance(distribution, Sequence):
        amounts = distribution
    else:
        amounts = [distribution]
    match [float(parse_amount(name, amount)) for amount in amounts]:
        case [value]:
            return dict.fromkeys(_LEVELS, value)
        case [p50, p95, p99] if p50 <= p95 <= p99:
            return {"mean": p50, "p50": p50, "p95": p95, "p99": p99}
    raise InvalidSetting(f"{name} must be one number, or a rising P50/P95/P99 such as 30/60/90; got {distribution!r}.")
