"""Sends one trial's request through the caller's function, and grades the reply."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from windowfit.counting import get_token_counter
from windowfit.errors import InvalidSetting
from windowfit.insight.curves.grading import Grader, has_answer, has_citation
from windowfit.insight.curves.journal import TrialResult
from windowfit.insight.curves.trials import Trial


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply with the provider's usage and latency. A value that is None is counted or measured locally."""

    text: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    seconds: float | None = None
    is_truncated: bool = False
    """Whether the reply was truncated at its output limit."""


type RequestSender = Callable[[dict[str, Any]], str | Answer]
"""Takes a fitted request, and returns the model's reply."""


def evaluate_trial(trial: Trial, send_request: RequestSender, grader: Grader | None) -> TrialResult:
    """Send `trial` and return its measurements. Raise `InvalidSetting` if either function returns an invalid value."""
    start_time = time.perf_counter()
    reply = send_request(trial.request)
    elapsed_seconds = time.perf_counter() - start_time
    answer = reply if isinstance(reply, Answer) else Answer(reply)
    if not isinstance(answer.text, str):
        raise InvalidSetting(f"`ask` must return a string or an Answer; got a {type(answer.text).__name__}.")
    grade = (grader or has_answer)(trial.case, answer.text)
    if not hasattr(grade, "__float__") or not 0 <= float(grade) <= 1:
        raise InvalidSetting(f"The grader must return a boolean or a number from 0 to 1; got {grade!r}.")
    return TrialResult(
        grade=float(grade),
        has_citation=has_citation(answer.text, trial.case.sources),
        latency_seconds=elapsed_seconds if answer.seconds is None else answer.seconds,
        input_tokens=answer.input_tokens or trial.input_tokens,
        output_tokens=answer.output_tokens or get_token_counter(trial.model, trial.api).count_estimate(answer.text),
        is_truncated=answer.is_truncated,
    )
