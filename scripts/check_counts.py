"""Compare counts with what providers billed, and refit the constants of counting/overheads.py.

    WINDOWFIT_DATA=... python scripts/check_counts.py [--refit]

The directory contains counts.jsonl: recorded requests with `api`, `model`, `served_model`, `source` and `input_tokens`.
`--refit` minimises the absolute error for each set of overheads, and repeats that with each source held out. Adopt a
new constant only if the held-out error also falls, and many requests depend on the constant.
"""

import json
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, median, quantiles

from windowfit import Budget
from windowfit.counting import Size, overheads
from windowfit.counting.factory import get_family_counter
from windowfit.counting.families import ModelFamily, resolve_family
from windowfit.formats import parse_request
from windowfit.messages import Prompt

# The smallest change that the search makes to each field of `Overheads`.
STEP_SIZES = {
    **dict.fromkeys(("base", "system", "user", "assistant", "thinking", "preamble", "forced_call", "definition"), 1),
    **dict.fromkeys(("schema_property", "nested_object", "call", "stored_call", "argument", "parallel_call"), 1),
    "schema": 1,
    "schema_scale": 0.05,
    "encrypted_rate": 0.01,
}
# A slope is measured over this many steps, so that the rounding of the estimate is negligible.
SLOPE_STEP_COUNT = 1000
MIN_REQUESTS_PER_FIELD = 5
DEFAULT_MARGIN = Budget().margin
OVERHEADS_NAMES = {value: name for name, value in vars(overheads).items() if isinstance(value, overheads.Overheads)}


@dataclass
class Recording:
    """A recorded request, with the provider's count and windowfit's."""

    source: str
    group: str
    """The API, or "other" if the host or the model is not that of the API's own vendor."""
    billed_tokens: int
    prompt: Prompt
    family: ModelFamily
    size: Size
    slopes: dict[str, float] = field(default_factory=dict)
    """The change in the estimate per step of each field. The estimate is linear in them."""


def get_group(row, model):
    if row["api"].startswith("openai"):
        is_own = row["provider"] in ("openai", "azure") and re.match(r"gpt-[3-9]|o[134]|chatgpt", model)
    elif row["api"] == "gemini":
        is_own = "gemini" in model and row["provider"] != "vertex"
    else:
        is_own = "claude" in model
    return row["api"] if is_own else "other"


def load_recordings(should_skip_vertex):
    """Return the recordings, grouped by the name of their overheads."""
    recordings_by_name = defaultdict(list)
    with Path(os.environ["WINDOWFIT_DATA"], "counts.jsonl").open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            if should_skip_vertex and row["provider"] == "vertex":
                continue
            model = row["served_model"] or row["model"]
            prompt = parse_request(row["request"], row["api"], model).prompt
            family = resolve_family(model, row["api"])
            recording = Recording(
                source=row["source"],
                group=get_group(row, model.lower()),
                billed_tokens=row["input_tokens"],
                prompt=prompt,
                family=family,
                size=get_family_counter(family).count_prompt(prompt),
            )
            recordings_by_name[OVERHEADS_NAMES[family.overheads]].append(recording)
    return dict(sorted(recordings_by_name.items()))


def print_accuracy(name, recordings):
    errors = [abs(recording.size.tokens / recording.billed_tokens - 1) for recording in recordings]
    shortfalls = [recording.billed_tokens - recording.size.upper for recording in recordings]
    coverage = mean(shortfall <= 0 for shortfall in shortfalls)
    margin_coverage = mean(shortfall <= DEFAULT_MARGIN for shortfall in shortfalls)
    *_, p90 = quantiles(errors * 2, n=10, method="inclusive")  # Doubled, so that one recording is enough.
    print(
        f"{name:20} {len(recordings):4} requests, exact {mean(error == 0 for error in errors):4.0%},"
        f" median error {median(errors):5.1%}, p90 {p90:6.1%}, within upper {coverage:6.1%},"
        f" with the margin {margin_coverage:6.1%}"
    )


def measure_slopes(recording):
    family = recording.family
    slopes = {}
    for name, step_size in STEP_SIZES.items():
        value = getattr(family.overheads, name) + SLOPE_STEP_COUNT * step_size
        counter = get_family_counter(replace(family, overheads=replace(family.overheads, **{name: value})))
        slopes[name] = (counter.count_prompt(recording.prompt).tokens - recording.size.tokens) / SLOPE_STEP_COUNT
    return slopes


def predict_change(recording, steps):
    """Return the change in the estimate of `recording` from `steps`, a number of steps for each field."""
    return sum(recording.slopes[name] * step_count for name, step_count in steps.items())


def compute_residual(recording, steps):
    return recording.billed_tokens - recording.size.tokens - predict_change(recording, steps)


def list_moves(field_names):
    """Return the moves of the search: one field alone, or two in opposite directions, since many fields trade off."""
    single_moves = [{name: step_count} for name in field_names for step_count in (-16, -1, 1, 16)]
    pair_moves = [
        {first: sign, second: -sign * step_count}
        for sign in (1, -1)
        for first in field_names
        for second in field_names
        if first != second
        for step_count in (1, 2, 4)
    ]
    return single_moves + pair_moves


def find_best_move(recordings, steps, moves):
    """Return the move that lowers the weighted absolute error after `steps` the most, or {} if none lowers it."""
    residuals = [compute_residual(recording, steps) for recording in recordings]

    def compute_loss(move):
        losses = (
            abs(residual - predict_change(recording, move)) * recording.billed_tokens**-0.5
            for recording, residual in zip(recordings, residuals, strict=True)
        )
        return round(sum(losses), 1)

    return min([{}, *moves], key=compute_loss)


def fit_steps(recordings):
    """Return the number of steps by which to change each field, found by coordinate descent."""
    field_names = [
        name
        for name in STEP_SIZES
        if sum(1 for recording in recordings if recording.slopes[name]) >= MIN_REQUESTS_PER_FIELD
    ]
    moves = list_moves(field_names)
    steps = dict.fromkeys(field_names, 0)
    while move := find_best_move(recordings, steps, moves):
        for name, step_count in move.items():
            steps[name] += step_count
    return steps


def print_refitted_overheads(recordings):
    for recording in recordings:
        recording.slopes = measure_slopes(recording)
    current_overheads = recordings[0].family.overheads
    new_values = {
        name: round(getattr(current_overheads, name) + step_count * STEP_SIZES[name], 2)
        for name, step_count in fit_steps(recordings).items()
        if step_count
    }
    print("   ", new_values)
    for source in sorted({recording.source for recording in recordings}):
        steps = fit_steps([recording for recording in recordings if recording.source != source])
        held_out = [recording for recording in recordings if recording.source == source]
        errors = [abs(round(compute_residual(recording, steps))) / recording.billed_tokens for recording in held_out]
        print(f"    without {source}: median error {median(errors):.1%} on its {len(held_out)} requests")


def main():
    should_refit = "--refit" in sys.argv
    recordings_by_group = defaultdict(list)
    # Vertex bills tools differently from the Gemini API, and a request does not identify its host.
    for name, recordings in load_recordings(should_skip_vertex=should_refit).items():
        print_accuracy(name, recordings)
        if should_refit and name.startswith(("CLAUDE", "GEMINI")):
            print_refitted_overheads(recordings)
        for recording in recordings:
            recordings_by_group[recording.group].append(recording)
    print()
    for group, recordings in sorted(recordings_by_group.items()):
        print_accuracy(group, recordings)


if __name__ == "__main__":
    main()
