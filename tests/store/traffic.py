"""Generates synthetic records with realistic distributions, for tests and benchmarks."""

import random
import time

from windowfit.calls.record import Record
from windowfit.fitting.cuts import Cut
from windowfit.prices import Prices

PRICES_BY_MODEL = {
    "gpt-4o": Prices("2.5", 10, "1.25"),
    "gpt-4o-mini": Prices("0.15", "0.6", "0.075"),
    "claude-sonnet-4-5": Prices(3, 15, "0.3"),
    "local": None,
}
MEDIAN_OUTPUT_TOKENS_BY_TASK = {"support": 250, "search": 120, "classify": 8, "report": 700}
MAX_TOKENS_BY_SECTION = {"history": 5000, "documents": 2600}
OUTPUT_LIMIT = 1000
OUTPUT_TOKENS_PER_SECOND = 70
FAILURE_RATE = 0.02
SECONDS_PER_DAY = 86_400


def generate_records(count, days=30, end_time=None, seed=0):
    """Yield `count` records in order, over the `days` before `end_time`. Sizes are log-normal; some calls fail."""
    rng = random.Random(seed)
    end_time = end_time or time.time()
    for index in range(count):
        model = rng.choice(list(PRICES_BY_MODEL))
        task = rng.choice(list(MEDIAN_OUTPUT_TOKENS_BY_TASK))
        record = Record(
            id=f"{seed:04x}{index:012x}{rng.getrandbits(64):016x}",
            time=end_time - SECONDS_PER_DAY * days * (1 - (index + rng.random()) / count),
            tenant=f"team-{rng.randrange(3)}",
            tags={"task": task, "user": f"u{rng.randrange(5000)}"},
            api="openai-chat",
            model=model,
            window=32_000,
        )
        if rng.random() < FAILURE_RATE:
            record.outcome, record.status = rng.choice([("refused", 400), ("error", 500), ("error", 429)])
            record.latency = rng.random() / 100
        else:
            _fill_request_fields(record, rng)
            _fill_response_fields(record, rng, MEDIAN_OUTPUT_TOKENS_BY_TASK[task])
        yield record


def _fill_request_fields(record, rng):
    requested_tokens = {"history": int(rng.lognormvariate(7.3, 0.9)), "documents": int(rng.lognormvariate(7, 0.6))}
    sent_tokens = {section: min(tokens, MAX_TOKENS_BY_SECTION[section]) for section, tokens in requested_tokens.items()}
    record.cuts = [
        Cut(section, f"{section}[0:4]", "dropped", requested_tokens[section] - tokens, 0, "above the section's max")
        for section, tokens in sent_tokens.items()
        if tokens < requested_tokens[section]
    ]
    record.sections = {"instructions": 420, **sent_tokens, "question": rng.randrange(10, 200)}
    record.estimated_input = sum(record.sections.values())
    record.input_budget = 30_800
    record.output_reserve = OUTPUT_LIMIT
    record.output_limit = OUTPUT_LIMIT


def _fill_response_fields(record, rng, median_output_tokens):
    record.input_tokens = record.estimated_input
    record.cached_tokens = rng.choice([0, record.input_tokens // 256 * 128])  # none, or half in blocks of 128
    record.output_tokens = min(OUTPUT_LIMIT, 1 + int(median_output_tokens * rng.lognormvariate(0, 0.5)))
    record.status = 200
    record.stop = "length" if record.output_tokens == OUTPUT_LIMIT else "stop"
    record.served_model = record.model
    record.streamed = rng.random() < 0.6
    first_token_seconds = round(rng.lognormvariate(-1, 0.5), 6)
    record.first_token = first_token_seconds if record.streamed else None
    record.latency = round(first_token_seconds + record.output_tokens / OUTPUT_TOKENS_PER_SECOND, 6)
    if prices := PRICES_BY_MODEL[record.model]:
        record.cost = prices.cost(record.input_tokens, record.output_tokens, record.cached_tokens)
