"""Runs the requests of a plan. Each one either yields a complete reply or raises an error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from hashlib import sha256
from threading import Lock
from typing import Any, NamedTuple

from windowfit.calls.errors import ReplyCut
from windowfit.counting import TokenCounter
from windowfit.fitting.summaries.prompt import strip_reasoning
from windowfit.fitting.text.markup import escape_markup
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import encode_compact
from windowfit.formats.response import ResponseParser

MAX_ATTEMPT_COUNT = 2
"""A reply that is cut off, empty or too long is requested once more, in fewer words."""
_RETRY_WORD_DIVISOR = 3
_KEY_HEX_DIGITS = 40


@dataclass(frozen=True, slots=True, kw_only=True)
class StageServices:
    """What stages need from the call that runs them."""

    server: str
    """The origin and the path of the requests. Two servers can use one name for different models."""
    send_request: Callable[[ParsedRequest], Flow[ResponseParser]]
    """Sends a request that fits, without streaming, and raises if it is rejected. It runs in several threads."""
    check_cost: Callable[[Decimal | None, str], None]
    """Raises if `max_cost` does not cover the cost."""
    load_state: Callable[[list[str]], Flow[dict[str, Any]]]
    save_state: Callable[[str, Any], Flow[None]]
    """Stores finished replies, so that a second run does not pay for them."""
    report_progress: Callable[[int, int, str], object] | None = None
    max_workers: int = 4


@dataclass(frozen=True, slots=True)
class StagePlan:
    """What is known before the first request. The field names are the JSON keys of `--plan`."""

    work: str
    """A description, such as `Writing from an outline`."""
    calls: int
    most_calls: int
    """The request count if every reply is cut off."""
    cost: Decimal | None
    """The worst-case cost of `most_calls` requests, or None if a price is unknown."""

    def __str__(self) -> str:
        cost = "cost unknown" if self.cost is None else f"costing at most {self.cost:.4f}"
        return f"{self.work}: up to {self.calls:,} calls, or {self.most_calls:,} if replies are cut off, {cost}"


def sum_costs(costs: Sequence[Decimal | None]) -> Decimal | None:
    """Return the sum of `costs`, or None if any is unknown."""
    return None if None in costs else sum(filter(None, costs), Decimal(0))


def convert_tokens_to_words(tokens: int) -> int:
    """Return the word limit to state in a prompt so that the reply stays within `tokens`, at 2.5 tokens a word."""
    return tokens * 2 // 5


class StageTask(NamedTuple):
    description: str
    """What is requested, such as `the notes on part 3`."""
    build_request: Callable[[int], ParsedRequest]
    """Returns the request for a reply of at most that many words."""
    max_words: int
    max_tokens: int | None = None
    """The largest reply that the next stage can take."""

    def compute_state_key(self, server: str) -> str:
        request = self.build_request(self.max_words)
        encoded = encode_compact([server, request.model, request.raw_fields]).encode(errors="replace")
        return "stage:" + sha256(encoded).hexdigest()[:_KEY_HEX_DIGITS]


class StageRunner:
    """One run of `plan`. Creating it checks the plan's cost, and reports the plan as step 0."""

    def __init__(self, services: StageServices, plan: StagePlan, counter: TokenCounter) -> None:
        self._services = services
        self._counter = counter
        self._finished_step_count = 0
        self._total_step_count = plan.calls
        self._lock = Lock()
        services.check_cost(plan.cost, plan.work)
        if services.report_progress:
            services.report_progress(0, plan.calls, str(plan))

    def run_task(self, task: StageTask) -> Flow[str]:
        """Return the reply that an earlier run saved, or else request it. Raise `ReplyCut` if it is unusable."""
        key = task.compute_state_key(self._services.server)
        saved_values = yield from self._services.load_state([key])
        text = saved_values.get(key)
        if not isinstance(text, str):
            text = yield from self._request_reply(task)
            yield from self._services.save_state(key, text)
        self.finish_step(task.description)
        return text

    def set_remaining_steps(self, step_count: int) -> None:
        """Correct the total that progress reports, once it is known to differ from the plan."""
        self._total_step_count = self._finished_step_count + step_count

    def finish_step(self, description: str) -> None:
        with self._lock:
            self._finished_step_count += 1
            if self._services.report_progress:
                self._services.report_progress(self._finished_step_count, self._total_step_count, description)

    def _request_reply(self, task: StageTask) -> Flow[str]:
        max_words = task.max_words
        for _ in range(MAX_ATTEMPT_COUNT):
            reply = yield from self._services.send_request(task.build_request(max(max_words, 1)))
            text = strip_reasoning(reply.text)
            if reply.stop_reason == "length":
                problem = "was cut off. Raise the output limit, or use a model that follows length instructions"
            elif reply.stop_reason not in ("stop", None):
                problem = f"ended with the stop reason `{reply.stop_reason}`. Use another model"
                break
            elif not text:
                problem = "was empty. Use another model"
            elif task.max_tokens is not None and self._counter.count_upper_bound(escape_markup(text)) > task.max_tokens:
                problem = "was too long. Use a larger window, or a model that follows length instructions"
            else:
                return text
            max_words //= _RETRY_WORD_DIVISOR
        raise ReplyCut(f"The reply with {task.description} {problem}.", reply.text)
