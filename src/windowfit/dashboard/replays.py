"""The endpoints of the Playground's Agent log view.

A parsed log is cached under its digest, so that a step does not upload it again. A server that lacks it answers 409,
and the page repeats the request with the text. Any process can therefore handle any request.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from sys import getsizeof
from typing import Any, NamedTuple

from aiohttp import web
from pydantic import Field

from windowfit.budget import Budget, to_model_table
from windowfit.cache import BoundedCache
from windowfit.counting import get_token_counter
from windowfit.dashboard.playground import describe_fit, describe_refusal, describe_settings
from windowfit.dashboard.settings import SettingsForm, build_budget
from windowfit.errors import DoesNotFit
from windowfit.insight.replay import (
    DEFAULT_BUDGETS,
    Transcript,
    fit_step,
    parse_log_text,
    parse_transcript,
    replay_transcripts,
)

_PARSED_BYTES_PER_CHARACTER = 2
_BUDGET_SIGNIFICANT_DIGITS = 2


class LogForm(SettingsForm):
    name: str
    digest: str | None = None
    text: str | None = None


class ReplayForm(LogForm):
    max_input: int = Field(ge=1)


class StepForm(ReplayForm):
    step: int


class _ParsedLog(NamedTuple):
    digest: str
    transcript: Transcript
    warning: str | None
    character_count: int


class _LogKey(NamedTuple):
    digest: str
    name: str
    model: str | None


def _get_log_size(key: _LogKey, log: _ParsedLog) -> int:
    return getsizeof(key.name) + _PARSED_BYTES_PER_CHARACTER * log.character_count


_parsed_logs: BoundedCache[_LogKey, _ParsedLog] = BoundedCache(_get_log_size)


def describe_log(server_budget: Budget, form: LogForm) -> dict[str, Any]:
    """Return what the page shows of a log before its replay, and the budget to start with."""
    log = _load_log(form)
    transcript = log.transcript
    last_call = transcript.calls[-1]
    budget = server_budget.for_model(last_call.model)
    counter = get_token_counter(last_call.model, last_call.format.name, budget.tokenizer)
    last_size = counter.count_prompt(last_call.build_request().prompt).tokens + transcript.unlogged_tokens
    max_size = max(last_size, *(call.billed_input_tokens for call in transcript.calls))
    return {
        "digest": log.digest,
        "warning": log.warning,
        "source": transcript.source,
        "models": list(dict.fromkeys(call.model for call in transcript.calls if call.model)),
        "call_count": len(transcript.calls),
        "unlogged_tokens": transcript.unlogged_tokens,
        "max_size": max_size,
        "max_input": budget.max_input or _choose_initial_budget(max_size, transcript.unlogged_tokens),
    }


def replay_log(server_budget: Budget, form: ReplayForm, report_progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Return the size, cache hits and cost of each call, uncut and at `form.max_input`."""
    transcript = _load_log(form).transcript
    models = {call.model for call in transcript.calls if call.model}
    # The page's settings outrank the server's tables for each model, which still supply the other settings.
    budget = replace(
        build_budget(server_budget, form.settings, None),
        models={model: to_model_table(build_budget(server_budget, form.settings, model)) for model in models},
    )
    return replay_transcripts([transcript], [form.max_input], budget, report_progress).to_dict()


def preview_step(server_budget: Budget, form: StepForm) -> dict[str, Any]:
    """Return the call `form.step` of the log as `preview_fit` returns a request."""
    transcript = _load_log(form).transcript
    if not 1 <= form.step <= len(transcript.calls):
        raise web.HTTPBadRequest(text=f"step must be from 1 to {len(transcript.calls):,}; got {form.step}.")
    call = transcript.calls[form.step - 1]
    budget = replace(build_budget(server_budget, form.settings, call.model), max_input=form.max_input)
    result = describe_settings(server_budget, budget, call.model)
    try:
        fitted = fit_step([transcript], form.step, form.max_input, budget)
    except DoesNotFit as error:
        return result | describe_refusal(error)
    return result | describe_fit(fitted, call.build_request().prompt)


def _load_log(form: LogForm) -> _ParsedLog:
    if form.text is None:
        log = _parsed_logs.get_cached(_LogKey(form.digest or "", form.name, form.model))
        if log is None:
            raise web.HTTPConflict(text="This server has not cached the log. Repeat the request with its text.")
        return log
    digest = hashlib.sha256(form.text.encode(errors="surrogatepass")).hexdigest()
    entries = parse_log_text(form.text, form.name)
    transcript = parse_transcript(entries.values, form.name, model=form.model)
    log = _ParsedLog(digest, transcript, entries.warning, len(form.text))
    return _parsed_logs.put(_LogKey(digest, form.name, form.model), log)


def _choose_initial_budget(max_size: int, unlogged_tokens: int) -> int:
    """Return a round budget that cuts the largest call, and leaves at least half for what the log contains."""
    for max_input in DEFAULT_BUDGETS:
        if 2 * unlogged_tokens <= max_input < max_size:
            return max_input
    midpoint = (max_size + unlogged_tokens) // 2 + 1
    return round(midpoint, _BUDGET_SIGNIFICANT_DIGITS - len(str(midpoint)))
