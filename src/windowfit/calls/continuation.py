"""Builds the request for the rest of a reply: the task, an outline of the reply so far, and its tail verbatim."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from windowfit.budget import Budget
from windowfit.calls.auxiliary_requests import measure_request
from windowfit.calls.context import CallContext
from windowfit.calls.overlap import get_anchor
from windowfit.calls.preparation import resolve_round_budget, shrink_request
from windowfit.calls.round import Round
from windowfit.calls.values import PreparedRequest, RoundResult
from windowfit.counting import TokenCounter
from windowfit.errors import DoesNotFit
from windowfit.fitting.report import Fitted
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest

_MAX_TAIL_TOKENS = 2000
_MIN_TAIL_TOKENS = 40
# The two appended messages, without their text.
_MESSAGE_FRAMING_TOKENS = 24
_MAX_CHARACTERS_PER_TOKEN = 8
# A tail that is too long is cut to this percentage of its proportional length, so that few counts are needed.
_TAIL_SHRINK_PERCENT = 95
_MAX_OPENING_CHARACTERS = 80
_PARAGRAPH_START = re.compile(r"(?:\A|\n[ \t]*\n|\n(?=#))\s*(?P<line>\S[^\n]*)")

_CONTINUE_PROMPT = (
    "Your reply was cut off by a length limit. Go on with it, in the same language and form, with no remark and "
    "without starting over. Begin by repeating its last words exactly, which are:\n{anchor}"
)
_REPEAT_TOOL_CALL_PROMPT = (
    "Your reply was cut off by a length limit during a tool call. Make that call now, in full, and say nothing."
)
_OPENINGS_PROMPT = "Only the end of your reply so far is shown. Before it came passages that opened with:\n{openings}"


class Continuation(NamedTuple):
    request: PreparedRequest
    """The request to send."""
    task: PreparedRequest
    """The base of any later continuation. It includes a summary that was written for this one."""


def is_prefill_supported_by_server(sent_round: Round) -> bool:
    """Return whether the server is llama.cpp and the model does not reason. Its reply starts with the prefill again."""
    headers = {(name.lower(), value) for name, value in sent_round.response.headers}
    return ("server", "llama.cpp") in headers and not sent_round.reply.other_chunks


def prepare_continuation(
    context: CallContext, task: PreparedRequest, result: RoundResult, reply_text: str, is_prefilled: bool
) -> Flow[Continuation]:
    """Return the request that continues `reply_text`. Raise `DoesNotFit` or `CostExceeded` if none is possible.

    `task` is the request that started the reply, and `result` is the latest round.
    """
    report = task.fitted.report
    wire_format = task.fit_input.request.format
    budget = resolve_round_budget(context, task.constraints, report.model)
    task_request = wire_format.parse_request(task.fitted.request, report.model)
    builder = _ContinuationBuilder(
        budget=budget,
        counter=result.counter,
        reply_text=task_request.get_prefill() + reply_text,
        has_tool_call=result.reply.has_tool_call,
        is_prefilled=is_prefilled,
        output_limit=task.constraints.output_limit,
    )
    tail_tokens = min(_MAX_TAIL_TOKENS, report.input_budget // 3)
    while True:
        try:
            fitted = yield from builder.build_request(task_request, tail_tokens)
            break
        except DoesNotFit as error:
            # The task is cut as it would be for any smaller budget. If that is not enough, the tail is halved.
            with suppress(DoesNotFit):
                max_input = report.upper - (error.needed - error.available) - _MESSAGE_FRAMING_TOKENS
                smaller_task = yield from shrink_request(context, task, max_input)
                task = replace(task, fit_input=smaller_task.fit_input)
                smaller_request = wire_format.parse_request(smaller_task.fitted.request, report.model)
                fitted = yield from builder.build_request(smaller_request, tail_tokens)
                break
            tail_tokens //= 2
            if tail_tokens < _MIN_TAIL_TOKENS:
                raise
    return Continuation(request=replace(task, fitted=fitted, estimate=fitted.report), task=task)


@dataclass(frozen=True, slots=True, kw_only=True)
class _ContinuationBuilder:
    budget: Budget
    counter: TokenCounter
    reply_text: str
    has_tool_call: bool
    is_prefilled: bool
    output_limit: int | None

    def build_request(self, task_request: ParsedRequest, tail_tokens: int) -> Flow[Fitted]:
        """Append the reply so far to `task_request`, with at most `tail_tokens` of it verbatim."""
        text = self.reply_text.rstrip()
        tail = _get_tail(text, tail_tokens, self.counter)
        openings = _list_openings(text[: len(text) - len(tail)], tail_tokens // 3, self.counter)
        if self.is_prefilled:
            request = task_request.build_continuation(note=openings, assistant_text=tail)
        else:
            prompt = (
                _REPEAT_TOOL_CALL_PROMPT if self.has_tool_call else _CONTINUE_PROMPT.format(anchor=get_anchor(text))
            )
            user_text = f"{openings}\n\n{prompt}" if openings else prompt
            request = task_request.build_continuation(assistant_text=tail, user_text=user_text)
        if self.output_limit:
            request = request.with_output_limit(self.output_limit)
        return measure_request(request, self.budget)


def _get_tail(text: str, max_tokens: int, counter: TokenCounter) -> str:
    """Return the end of `text` within `max_tokens`. It starts at a word if that loses less than a quarter of it."""
    tail = text[-_MAX_CHARACTERS_PER_TOKEN * max_tokens :]
    while (tokens := counter.count_upper_bound(tail)) > max_tokens and len(tail) > 1:
        proportional_length = len(tail) * max_tokens // tokens
        tail = tail[-max(proportional_length * _TAIL_SHRINK_PERCENT // 100, 1) :]
    space_index = tail.find(" ")
    if len(tail) < len(text) and 0 <= space_index < len(tail) // 4:
        return tail[space_index + 1 :]
    return tail


def _list_openings(text: str, max_tokens: int, counter: TokenCounter) -> str:
    """Return how the paragraphs of `text` open. Above `max_tokens`, keep only headings, and then an even sample."""
    openings = [f"- {match['line'][:_MAX_OPENING_CHARACTERS]}" for match in _PARAGRAPH_START.finditer(text)]
    if counter.count_upper_bound("\n".join(openings)) > max_tokens:
        openings = [line for line in openings if line.startswith("- #")] or openings
    while len(openings) > 1 and counter.count_upper_bound("\n".join(openings)) > max_tokens:
        openings = openings[::2]
    return _OPENINGS_PROMPT.format(openings="\n".join(openings)) if openings else ""
